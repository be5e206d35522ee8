"""Whether an optimizer gives the same result on shards as on whole tensors, found by trying it."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.data.randomness import host_state_kept, seed_host
from accel.optim.moments import MomentOptimizer

_TORCH_RULES = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_KNOWN = tuple(getattr(torch.optim, name) for name in _TORCH_RULES.split())
_STEPS = 3
_LARGEST_SIDE = 4


def needs_whole_tensors(
    optimizer: Optimizer, shapes: Mapping[int, tuple[int, ...]], device: Any
) -> bool | None:
    """`shapes` gives each parameter's whole shape by its id. None where the optimizer cannot be tried."""
    # accel's own optimizers sum their norms over the shards.
    if type(optimizer) in _KNOWN or isinstance(optimizer, MomentOptimizer):
        return False
    try:
        whole = _trial(optimizer, shapes, device, lambda values: values)
    except Exception:
        return None
    try:
        shards = _trial(optimizer, shapes, device, _first_half)
    except Exception:
        return True
    return not all(
        torch.allclose(_first_half(all_moves), moves, rtol=1e-3, atol=1e-6)
        for all_moves, moves in zip(whole, shards, strict=True)
    )


def _first_half(values: Tensor) -> Tensor:
    half = values.flatten()[: -(-values.numel() // 2)]
    return half.reshape(-1, *[1] * (values.dim() - 1))


def _trial(
    optimizer: Optimizer, shapes: Mapping[int, tuple[int, ...]], device: Any, cut: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """How far a copy of the optimizer moves small stand-ins for the parameters."""
    generator = torch.Generator().manual_seed(0)

    def draw(key: int) -> Tensor:
        shape = [min(side, _LARGEST_SIDE) for side in shapes[key]]
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return cut(values / 10).to(device, copy=True)

    keys = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    stand_ins = {key: draw(key).requires_grad_() for key in keys if key in shapes}
    twin = object.__new__(type(optimizer))
    replaced: dict[int, Any] = {**stand_ins, id(optimizer): twin, id(optimizer.state): defaultdict(dict)}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        # A scheduler, or accel, may have put functions on the object that lead back to the real one.
        elif name not in ("step", "zero_grad"):
            vars(twin)[name] = copy.deepcopy(value, replaced)
    for group in twin.param_groups:
        # A warm-up may have set it to 0, which would hide any difference.
        group["lr"] = 0.1 if isinstance(group.get("lr"), float) else group.get("lr")
    starts = [stand_in.detach().clone() for stand_in in stand_ins.values()]
    with host_state_kept():
        seed_host(0)
        for _ in range(_STEPS):
            for key, stand_in in stand_ins.items():
                stand_in.grad = draw(key)
            twin.step()
    return [(end.detach() - start).cpu() for end, start in zip(stand_ins.values(), starts, strict=True)]
