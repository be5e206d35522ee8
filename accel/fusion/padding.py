"""Running each block on the real tokens alone.

Between blocks the hidden states keep their padded shape. So whatever surrounds a block, such as a pipeline or
the model's own pooling, finds them where it always did.
"""

from typing import Any

from torch import Tensor, nn

from accel.backends.packing import Packing
from accel.errors import ModelError
from accel.fusion.attention import DeferredMask

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def skip_padding_in(block: nn.Module) -> None:
    block.register_forward_pre_hook(_pack_inputs, with_kwargs=True)
    # First among the hooks, so that the others see the padded output.
    block.register_forward_hook(_unpack_output, with_kwargs=True, prepend=True)


def _packing_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Packing | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, DeferredMask) and value.skips_padding:
            return value.packing
    return None


def _pack_inputs(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    packing = _packing_in(args, kwargs)
    if packing is None:
        return None
    return _pack(args, packing), {name: _pack(value, packing) for name, value in kwargs.items()}


def _pack(value: Any, packing: Packing) -> Any:
    if type(value) is tuple:
        return tuple(_pack(item, packing) for item in value)
    if not isinstance(value, Tensor) or value.dim() < 2:
        return value
    if value.shape[0] not in (1, packing.shape[0]) or value.shape[1] != packing.shape[1]:
        raise ModelError(
            f"A block takes a tensor of shape {list(value.shape)}, which is not one entry for each token, so "
            "its padding cannot be skipped. Pass fuse=False."
        )
    return packing.pack(value)[None]


def _unpack_output(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    packing = _packing_in(args, kwargs)
    if packing is None:
        return None
    if isinstance(output, Tensor):
        return packing.unpack(output.squeeze(0))
    return packing.unpack(output[0].squeeze(0)), *output[1:]
