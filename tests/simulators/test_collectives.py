import copy
import os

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
    uneven = [[1, 1], [0, 2]][rank], [[1, 0], [1, 2]][rank]
    dist.all_to_all_single(results.setdefault("uneven", blank(sum(uneven[1]))), mine(), uneven[1], uneven[0])
    swaps = [(dist.irecv, results.setdefault("recv", blank())), (dist.isend, mine())]
    for work in dist.batch_isend_irecv([dist.P2POp(*swap, 1 - rank) for swap in swaps]):
        work.wait()
    dist.barrier()
    return results


def compare_collectives():
    results = every_collective(accel.get_accelerator().device)
    torch.testing.assert_close(results, every_collective("cpu"), check_device=False)
    return results["sum"].tolist()


def test_collectives_equal_the_hosts(hw):
    assert run_ranks(compare_collectives, 2, backend=hw.name) == [[12, 14]] * 2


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


def test_hccl_takes_only_what_the_card_does(stand_in):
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
    device = accel.get_accelerator().device_type
    options = (
        {},
        {"device_ids": [dist.get_rank()]},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
    )
    exact = [gradients_under(lambda m, o=o: DistributedDataParallel(m, **o), device) for o in options]
    return max(exact), gradients_under(compressed, device)


def test_ddp_gives_the_whole_batchs_gradient(hw):
    for exact, rounded in run_ranks(data_parallel, 2, backend=hw.name):
        assert exact < 1e-6 and rounded < 1e-3


def host_engines_beside_the_simulator():
    torch.ones(1, device=accel.get_accelerator("sim-npu").device)
    dist.barrier()
    mesh = init_device_mesh("cpu", (2,))
    wrappers = (DistributedDataParallel, fully_shard, lambda model: fully_shard(model, mesh=mesh))
    return max(gradients_under(wrap, "cpu") for wrap in wrappers)


def test_a_loaded_simulator_leaves_host_engines_alone(stand_in):
    assert max(run_ranks(host_engines_beside_the_simulator, 2, backend="cpu")) < 1e-6


def overflow_on_one_rank():
    hw = accel.get_accelerator()
    weight = nn.Parameter(torch.ones(1, device=hw.device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), hw.grad_scaler(init_scale=1024.0)
    scaler.scale(weight.half().float().sum() * (100 if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    return weight.item(), scaler.get_scale()


def test_ranks_share_the_overflow_flag(npu):
    with simulate(profile="910a"):
        assert run_ranks(overflow_on_one_rank, 2, backend="sim-npu") == [(1, 512)] * 2


def sharded():
    return gradients_under(fully_shard, accel.get_accelerator().device_type)


def test_fsdp_gives_the_whole_batchs_gradient(hw):
    if reason := hw.capabilities.unsupported_engines.get("fsdp"):
        pytest.skip(reason)
    assert max(run_ranks(sharded, 2, backend=hw.name)) < 1e-6


def synchronised_batch_norm():
    device, rows = (
        accel.get_accelerator().device,
        torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0)),
    )
    own = slice(0, 2) if dist.get_rank() == 0 else slice(2, 5)
    results = []
    for norm, x in (
        (nn.BatchNorm1d(3), rows.clone()),
        (nn.SyncBatchNorm(3).to(device), rows[own].to(device)),
    ):
        out = norm(x.requires_grad_())
        out.sin().sum().backward()
        if isinstance(norm, nn.SyncBatchNorm):
            dist.all_reduce(norm.weight.grad)
        part = slice(None) if len(x) < len(rows) else own
        results.append([out[part], x.grad[part], norm.weight.grad, norm.running_mean, norm.running_var])
    torch.testing.assert_close(*results, check_device=False)
    return len(x)


def test_batch_norm_over_ranks_gives_the_whole_batchs_numbers(hw):
    assert run_ranks(synchronised_batch_norm, 2, backend=hw.name) == [2, 3]


def connected_early():
    """As torch's FSDP2 example does it: only the mesh selects this rank's device."""
    kind = torch.accelerator.current_accelerator().type
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device), device_id=device)
    init_device_mesh(kind, (3,))
    pair = dist.new_group([0, 2])
    total = torch.tensor([1.0 + dist.get_rank()], device=kind)
    if dist.get_rank() != 1:
        dist.all_reduce(total, dist.ReduceOp.AVG, pair)
    dist.barrier()
    return dist.get_backend(), total.item()


def test_the_vendors_process_group_makes_subgroups(real):
    name = real.communication_backend_name()
    assert run_ranks(connected_early, 3, backend=real.name, join=False) == [(name, 2)] * 3
