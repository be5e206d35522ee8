"""Checks of the device itself: placement, dtypes, memory, seeds, autocast, the scaler and collectives."""

import gc
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from accel.backends import get_accelerator
from accel.backends.base import DTYPES, Accelerator
from accel.backends.reporting import format_bytes
from accel.testing.conformance.check import (
    TOLERANCE,
    Check,
    NotApplicable,
    expect,
    expect_close,
    expect_same_function,
    noise,
    require_dtype,
)
from accel.testing.processes import run_ranks

_BLOCK_BYTES = 2**26
# The host's allocator may serve this many blocks from memory that the process already holds.
_HOST_BLOCKS = 32


def placement(hw: Accelerator) -> str:
    count, index = hw.device_count(), hw.current_device()
    expect(0 <= index < count, f"the current device is {index}, and device_count() is {count}")
    hw.set_device(index)
    expect(hw.device.type == hw.device_type, f"hw.device is {hw.device}, not of type {hw.device_type}")
    placed = torch.arange(4.0).to(hw.device)
    expect(placed.device == hw.device, f"a tensor sent to {hw.device} is on {placed.device}")
    doubled = placed * 2
    hw.synchronize()
    expect_close("a sum made on the device", doubled.sum(), 12.0)
    return hw.current_device_name()


def dtypes(hw: Accelerator) -> str:
    listed = hw.capabilities.dtypes
    expect(
        "fp32" in listed and listed <= set(DTYPES), f"dtypes must include fp32, and be among {list(DTYPES)}"
    )
    for name in sorted(listed):
        a, b = noise(8, 16, seed=1).to(DTYPES[name]), noise(16, 8, seed=2).to(DTYPES[name])
        product = a.to(hw.device) @ b.to(hw.device)
        expect(product.dtype == DTYPES[name], f"{name} is listed, and its matmul is {product.dtype}")
        expect_close(f"a matmul in {name}", product, a.double() @ b.double(), TOLERANCE.get(name, 1e-12))
    return ", ".join(sorted(listed))


def memory(hw: Accelerator) -> str:
    gc.collect()
    hw.reset_peak_memory()
    before, total = hw.memory_allocated(), hw.total_memory()
    expect(0 <= before < total, f"{before} bytes are in use, of {total}")
    size = min(_BLOCK_BYTES, (total - before) // (2 * _HOST_BLOCKS))
    on_host = hw.capabilities.host_memory
    blocks: list[torch.Tensor] = []
    while len(blocks) < (_HOST_BLOCKS if on_host else 1) and hw.memory_allocated() < before + size:
        blocks.append(torch.ones(size, dtype=torch.uint8, device=hw.device))
    held = hw.memory_allocated()
    expect(held >= before + size, f"memory in use rose by {held - before} bytes for a tensor of {size}")
    blocks.clear()
    hw.synchronize()
    hw.empty_cache()
    after, peak = hw.memory_allocated(), hw.max_memory_allocated()
    expect(on_host or after <= held - size, f"memory in use fell by {held - after} bytes on freeing {size}")
    expect(peak >= before + size, f"the peak is {peak} bytes, though {held} were in use")
    return f"{format_bytes(total)} in all"


def seeds(hw: Accelerator) -> None:
    def draw() -> list[float]:
        ones = torch.ones(64, device=hw.device)
        return (F.dropout(ones, 0.5) + torch.rand(64, device=hw.device)).tolist()

    for seed in (hw.manual_seed, hw.seed_device):
        draws = []
        for value in (1, 1, 2):
            seed(value)
            draws.append(draw())
        expect(draws[0] == draws[1], f"{seed.__name__} twice with one seed gives different numbers")
        expect(draws[0] != draws[2], f"{seed.__name__} with two seeds gives the same numbers")
    state = hw.get_rng_state()
    first = draw()
    hw.set_rng_state(state)
    expect(draw() == first, "set_rng_state does not bring back what followed get_rng_state")


def autocast(precision: str, hw: Accelerator) -> str:
    require_dtype(hw, precision)

    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        with hw.autocast(precision):
            out = F.linear(x, weight)
        expect(out.dtype == DTYPES[precision], f"a matmul under {precision} autocast is {out.dtype}")
        expect(F.linear(x, weight).dtype == torch.float32, "autocast stays on after its block")
        return out

    inputs = [noise(8, 16, seed=1), noise(8, 16, seed=2)]
    return (
        f"error {expect_same_function('a matmul', hw, product, F.linear, inputs, TOLERANCE[precision]):.0e}"
    )


def scaler(hw: Accelerator) -> None:
    """The gradient is 4 times the scale: beyond fp16 at the first scale, and within it at the second."""
    require_dtype(hw, "fp16")
    weight = torch.ones(1, 1, device=hw.device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.125)
    scaling = hw.grad_scaler(init_scale=2.0**14)
    for expected, what in ((1.0, "the weight after an overflow"), (0.5, "the weight after a good step")):
        optimizer.zero_grad()
        with hw.autocast("fp16"):
            loss = F.linear(torch.full((1, 1), 4.0, device=hw.device), weight).float().sum()
        scaling.scale(loss).backward()
        scaling.step(optimizer)
        scaling.update()
        expect_close(what, weight, [[expected]])
    restored = hw.grad_scaler()
    restored.load_state_dict(scaling.state_dict())
    expect(restored.get_scale() == 2.0**13, f"the saved scale is {restored.get_scale()}, not half the first")


def collectives(hw: Accelerator) -> str:
    if not dist.is_available():
        raise NotApplicable("this build of torch has no torch.distributed")
    world_size = 2 if hw.capabilities.shared_device or hw.device_count() > 1 else 1
    total = world_size * (world_size + 1) / 2
    for rank, answers in enumerate(run_ranks(_communicate, world_size, backend=hw.name)):
        expect_close(f"rank {rank}'s broadcast", answers.pop("broadcast"), [float(world_size)])
        expect_close(f"rank {rank}'s gather", answers.pop("gather"), torch.arange(world_size) + 1)
        for name, value in answers.items():
            expect_close(f"rank {rank}'s sum in {name}", value, [total])
    return f"{hw.communication_backend_name()}, {'2 ranks' if world_size == 2 else '1 rank: one device'}"


def _communicate() -> dict[str, torch.Tensor]:
    hw, mine = get_accelerator(), torch.tensor([dist.get_rank() + 1.0])
    usable = sorted(hw.capabilities.collective_dtypes & hw.capabilities.dtypes)
    answers = {name: mine.to(hw.device, DTYPES[name], copy=True) for name in usable}
    answers["host memory"] = mine.clone()
    for value in answers.values():
        dist.all_reduce(value)
    parts = [torch.zeros(1, device=hw.device) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine.to(hw.device))
    sent = mine.to(hw.device, copy=True)
    dist.broadcast(sent, dist.get_world_size() - 1)
    return {**answers, "gather": torch.cat(parts), "broadcast": sent}


CHECKS = (
    Check("device", placement, quick=True),
    Check("dtypes", dtypes, quick=True),
    Check("memory", memory),
    Check("seeds", seeds, quick=True),
    Check("autocast bf16", partial(autocast, "bf16")),
    Check("autocast fp16", partial(autocast, "fp16")),
    Check("gradient scaler", scaler),
    Check("collectives", collectives),
)
