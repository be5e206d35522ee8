"""Makes every backend draw the same random numbers: all come from the host's generator, in one layout."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

from accel.backends import kernel_checks
from accel.backends.base import Accelerator
from accel.data.randomness import host_state_kept, seed_host
from accel.rehearsal.watching.frames import Args, Kwargs
from accel.simulators import attention
from accel.simulators.operators import tensors_in

_HALVES = (torch.float16, torch.bfloat16)
# Their draws happen inside a kernel.
_FUSED = ("attention", "rnn", "lstm", "gru", "cudnn", "sdp")
# A device generator is left at this offset, so that an offset of 0 shows that it was seeded again.
_USED_OFFSET = 4


@cache
def is_draw(operator: OpOverload) -> bool:
    is_fused = any(word in operator.__name__ for word in _FUSED)
    return (
        operator.namespace == "aten" and torch.Tag.nondeterministic_seeded in operator.tags and not is_fused
    )


class Draws:
    def __init__(self, hw: Accelerator, note_error: Callable[[RuntimeError], bool]) -> None:
        self._note_error = note_error
        self._host_generators: dict[int, torch.Generator] = {}
        self._local_seed: int | None = None
        # For a script that sets no seed.
        seed_host(0)
        kernel_checks.POLICY.portable_dropout = True
        attention.dropout_seed = lambda driver: _new_seed(None)
        if hw.device_type == "cpu":
            # Seeding a card leaves the host's generator alone, so it must here too.
            vars(hw).update(seed_device=lambda seed: None, set_rng_state=lambda state: None)
        elif not hw.capabilities.simulated:
            _use_math_attention_for_dropout()

    def expect_local_draw(self) -> None:
        """A distributed tensor is about to draw. On some devices it rewinds the host's generator after."""
        self._local_seed = _new_seed(None)

    def run(self, operator: OpOverload, args: Args, kwargs: Kwargs) -> object:
        if self._local_seed is not None:
            seed, self._local_seed = self._local_seed, None
            with host_state_kept():
                torch.default_generator.manual_seed(seed)
                return self.run(operator, args, kwargs)
        tensors = tensors_in((args, kwargs))
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type == "meta":
            return operator(*args, **kwargs)
        if kwargs.get("generator") is not None:
            kwargs = {
                **kwargs,
                "generator": self._on_host(kwargs["generator"], device, operator, args, kwargs),
            }
        if operator is torch.ops.aten.native_dropout.default and args[2] is not False and args[1] < 1:
            kept = _keep_mask(args[0], args[1], None).to(device)
            return args[0] * kept / (1 - args[1]), kept
        if operator is torch.ops.aten.bernoulli_.float:
            probability = args[1] if args[1:] else 0.5
            return args[0].copy_(_keep_mask(args[0], 1 - probability, kwargs.get("generator")))
        if "rrelu" in operator.__name__:
            return _rrelu(operator, *args)
        return _draw_on_host(operator, args, kwargs, device, tensors)

    def _on_host(
        self,
        generator: torch.Generator,
        device: torch.device,
        operator: OpOverload,
        args: Args,
        kwargs: Kwargs,
    ) -> torch.Generator:
        """The host generator to use in place of the script's. Reports a host one used on a device."""
        if generator.device.type != "cpu":
            key = generator._cdata  # type: ignore[attr-defined]
            if generator.get_offset() == 0 or key not in self._host_generators:
                self._host_generators[key] = torch.Generator("cpu").manual_seed(generator.initial_seed())
                generator.set_offset(_USED_OFFSET)
            return self._host_generators[key]
        if device.type != "cpu":
            state = generator.get_state()
            try:
                operator(*args, **kwargs)
            except RuntimeError as error:
                if not self._note_error(error):
                    raise
            generator.set_state(state)
        return generator


def _new_seed(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _keep_mask(like: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    return attention.dropout_mask(like.shape, dropout, _new_seed(generator))


def _rrelu(
    operator: OpOverload,
    x: Tensor,
    slopes: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
) -> Tensor:
    if not training:
        return operator(x, slopes, lower, upper)
    slopes.copy_(torch.empty(x.shape, device="cpu").uniform_(lower, upper)).masked_fill_(x > 0, 1)
    return x.mul_(slopes) if operator.overloadpacket.__name__.endswith("_") else x * slopes


def _draw_on_host(
    operator: OpOverload, args: Args, kwargs: Kwargs, device: torch.device, tensors: list[Tensor]
) -> object:
    """Draw into contiguous fp32, because dtypes and strides differ between backends."""

    def plain(tensor: Tensor) -> Tensor:
        host = tensor.to("cpu").contiguous()
        return host.float() if host.dtype in _HALVES else host

    dtype = kwargs.get("dtype") or (tensors[0].dtype if tensors else torch.get_default_dtype())
    host_args, host_kwargs = tree_map_only(Tensor, plain, (args, dict(kwargs)))
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    if dtype in _HALVES and kwargs.get("dtype"):
        host_kwargs["dtype"] = torch.float32
    result = operator(*host_args, **host_kwargs)
    if "out" in kwargs:
        return kwargs["out"].resize_(result.shape).copy_(result)
    if operator._schema.is_mutable:
        return args[0] if result is args[0] else args[0].copy_(result)

    def back(tensor: Tensor) -> Tensor:
        return (tensor.to(dtype) if dtype in _HALVES and tensor.is_floating_point() else tensor).to(device)

    return tree_map_only(Tensor, back, result)


def _use_math_attention_for_dropout() -> None:
    """A card's fused attention draws inside its kernel, so with dropout it takes the plain formula."""
    attend = F.scaled_dot_product_attention

    @wraps(attend)
    def aligned(*args: Any, **kwargs: Any) -> Tensor:
        if not (args[4] if args[4:] else kwargs.get("dropout_p")):
            return attend(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*args, **kwargs)

    F.scaled_dot_product_attention = aligned
