"""An operator's results and arithmetic, found by running the simulator's own form of it on meta tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from accel.simulators.card import CARD
from accel.simulators.operators import Arguments, Crossing, Driver, Operator, tensors_in

META = torch.device("meta")


@dataclass(frozen=True)
class _Argument:
    """A result that is the call's own tensor of this number."""

    number: int


@dataclass(frozen=True)
class Outline:
    """It holds for every call with the same shapes, and keeps no device tensor alive."""

    result: Any
    # The meta tensors in `result`, and the new shape of each argument that is resized, by its number.
    made: list[Tensor]
    resized: dict[int, Tensor]
    device: torch.device | None
    flops: int

    def allocate(self, tensors: list[Tensor]) -> Any:
        for number, like in self.resized.items():
            tensors[number].resize_(like.shape)
        return self._build(self.result, tensors)

    def _build(self, part: Any, tensors: list[Tensor]) -> Any:
        if isinstance(part, Tensor):
            return torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=self.device)
        if isinstance(part, (list, tuple)):
            return type(part)([self._build(item, tensors) for item in part])
        return tensors[part.number] if isinstance(part, _Argument) else part


def to_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class _Counting(TorchDispatchMode):
    """Keeps a formula's own tensors off the host too, and adds up its matmuls as torch does."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (torch.ops.aten.item, torch.ops.aten._local_scalar_dense):
            return 0  # A formula reads only seeds.
        if func.overloadpacket is torch.ops.aten.matmul:
            with self:
                return func.decompose(*args)
        args, kwargs = tree_map_only(
            Tensor, lambda each: to_meta(each) if each.is_cpu and each.dim() else each, (args, kwargs or {})
        )
        if "device" in kwargs:
            kwargs["device"] = META
        result = func(*args, **kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


class _ToMeta(Crossing):
    def __init__(self) -> None:
        super().__init__()
        self.device: torch.device | None = None
        self.resized: list[tuple[Tensor, Tensor]] = []

    def host_view(self, tensor: Tensor) -> Tensor:
        self.aim_at(tensor.device)
        CARD.check_dtype(tensor.dtype)
        return to_meta(tensor)

    def aim_at(self, device: torch.device) -> None:
        if device.index is not None:
            CARD.check_index(device.index)
        self.device = device

    def upload(self, result: Tensor) -> Tensor:
        return torch.empty_like(result, device=META)

    def output(self, view: Tensor) -> Tensor:
        return view

    def follow(self, view: Tensor) -> None:
        tensor = self.pairs[id(view)][1]
        if view.shape != tensor.shape:
            self.resized.append((tensor, view))


class Outliner(Driver):
    """Outlines one operator, under the card's rules."""

    def __init__(self, overload: Any, driver: Driver, compute: Callable[..., Any] | None) -> None:
        self._operator, self._real = Operator(overload, self, compute), driver
        self._crossings: list[_ToMeta] = []
        self._counting = _Counting()

    def __call__(self, args: Any, kwargs: Arguments, tensors: list[Tensor]) -> Outline:
        """`tensors` are those among the arguments."""
        self._counting.flops = 0
        try:
            with self._counting:
                result = self._operator(args, kwargs)
        finally:
            crossing = self._crossings.pop()
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        result = tree_map_only(
            Tensor, lambda each: each if each.is_meta else _Argument(numbers[id(each)]), result
        )
        resized = {numbers[id(tensor)]: like for tensor, like in crossing.resized}
        return Outline(result, tensors_in(result), resized, crossing.device, self._counting.flops)

    def crossing(self, spans_devices: bool = False) -> Crossing:
        self._crossings.append(_ToMeta())
        return self._crossings[-1]

    def refused_host_argument(
        self, operator: Operator, on_host: Mapping[str, list[Tensor]], args: Any, kwargs: Arguments
    ) -> str | None:
        with torch._C._DisableTorchDispatch():
            return self._real.refused_host_argument(operator, on_host, args, kwargs)

    def next_seed(self, generator: torch.Generator | None, operator: str) -> int:
        return 0

    def check_room(self, size: int) -> None:
        """An outline takes none."""
