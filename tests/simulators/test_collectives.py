import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import accel
from accel.backends.sim_npu import RuleError, simulate
from accel.testing import run_ranks


def every_collective(device):
    rank = dist.get_rank()
    results = {}

    def mine():
        return torch.tensor([1.0, 2.0], device=device) + 10 * rank

    def blank(size=2):
        return torch.zeros(size, device=device)

    dist.all_reduce(results.setdefault("sum", mine()))
    dist.all_reduce(results.setdefault("max", mine().long()), dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(results.setdefault("broadcast", mine()), 1)
    dist.reduce(reduced := mine(), 0)
    results["reduce"] = reduced * (rank == 0)
    dist.all_gather(results.setdefault("all_gather", [blank(), blank()]), mine())
    dist.all_gather_into_tensor(results.setdefault("all_gather_into_tensor", blank(4)), mine())
    dist.reduce_scatter_tensor(results.setdefault("reduce_scatter_tensor", blank(1)), mine())
    dist.all_to_all_single(results.setdefault("all_to_all", blank()), mine())
    dist.gather(mine(), results.setdefault("gather", [blank(), blank()] if rank == 0 else None), 0)
    dist.scatter(results.setdefault("scatter", blank()), [mine(), -mine()] if rank == 0 else None, 0)
    sending = dist.isend(mine(), 1 - rank)
    dist.recv(results.setdefault("recv", blank()), 1 - rank)
    sending.wait()
    dist.barrier()
    return results


def compare_collectives():
    torch.testing.assert_close(every_collective("npu"), every_collective("cpu"), check_device=False)
    return every_collective("npu")["sum"].tolist()


def test_collectives_equal_the_hosts():
    assert run_ranks(compare_collectives, 2, backend="sim-npu") == [[12, 14]] * 2


def device_only_group():
    group = dist.new_group(backend="hccl")
    names = [None, None]
    dist.all_gather_object(names, f"rank {dist.get_rank()}", group)
    dist.barrier(group, device_ids=[0])
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2), group=group)
    with pytest.raises(RuleError, match="'float64'"):
        dist.all_reduce(torch.ones(2, device="npu").view(torch.float64), group=group)
    with pytest.raises(RuleError, match="'host-tensor'"):
        dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2, device="npu"), group)
    with pytest.raises(RuleError, match="'collective'"):
        dist.all_reduce(torch.ones(4, device="npu")[::2], group=group)
    return names


def test_hccl_takes_only_what_the_card_does():
    assert run_ranks(device_only_group, 2, backend="sim-npu") == [["rank 0", "rank 1"]] * 2


def gradients_under(wrap, device):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(2, 5, 3)
    whole = copy.deepcopy(model)
    whole(rows).square().mean().backward()
    wrapped = wrap(model.to(device))
    for _ in range(3):
        wrapped.zero_grad()
        wrapped(rows[dist.get_rank()].to(device)).square().mean().backward()
    gradient = model[0].weight.grad
    gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
    assert gradient.device.type == device
    return float((gradient.cpu() - whole[0].weight.grad).abs().max())


def compressed(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def data_parallel():
    options = ({}, {"device_ids": [0]}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True})
    exact = [gradients_under(lambda m, o=o: DistributedDataParallel(m, **o), "npu") for o in options]
    return max(exact), gradients_under(compressed, "npu")


def test_ddp_gives_the_whole_batchs_gradient():
    for exact, rounded in run_ranks(data_parallel, 2, backend="sim-npu"):
        assert exact < 1e-6 and rounded < 1e-3


def host_engines_beside_the_simulator():
    torch.ones(1, device=accel.get_accelerator("sim-npu").device)
    dist.barrier()
    mesh = init_device_mesh("cpu", (2,))
    wrappers = (DistributedDataParallel, fully_shard, lambda model: fully_shard(model, mesh=mesh))
    return max(gradients_under(wrap, "cpu") for wrap in wrappers)


def test_a_loaded_simulator_leaves_host_engines_alone():
    assert max(run_ranks(host_engines_beside_the_simulator, 2, backend="cpu")) < 1e-6


def overflow_on_one_rank():
    hw = accel.get_accelerator()
    weight = nn.Parameter(torch.ones(1, device=hw.device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), hw.grad_scaler(init_scale=1024.0)
    scaler.scale(weight.half().float().sum() * (100 if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    return weight.item(), scaler.get_scale()


def test_ranks_share_the_overflow_flag():
    with simulate(profile="910a"):
        assert run_ranks(overflow_on_one_rank, 2, backend="sim-npu") == [(1, 512)] * 2


def sharded():
    return gradients_under(fully_shard, "npu")


def test_fsdp_gives_the_whole_batchs_gradient(hw):
    if reason := hw.capabilities.unsupported_engines.get("fsdp"):
        pytest.skip(reason)
    assert max(run_ranks(sharded, 2, backend="sim-npu")) < 1e-6
