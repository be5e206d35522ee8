"""The contract between accel and a kind of device. A backend writes the abstract methods; the rest follow."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor

from accel.backends import attention_routes as routes
from accel.backends.attention import as_mask, check_attention_inputs, check_packed_inputs, sdpa_attention
from accel.backends.capabilities import Capabilities
from accel.backends.packing import Lengths
from accel.errors import BackendError, MaskError, SettingsError
from accel.masks import Mask

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Accelerator(ABC):
    """One kind of device. The constructor raises, with the cause, where the backend cannot be used.

    A backend subclasses this, sets `name`, `device_type` and `capabilities`, and writes the abstract methods.

    Example:
        ```python
        hw = accel.get_accelerator()
        with hw.autocast("bf16"):
            loss = model(batch.to(hw.device))
        ```
    """

    name: str
    device_type: str
    capabilities: Capabilities

    @abstractmethod
    def device_count(self) -> int:
        """How many devices this process can see."""

    @abstractmethod
    def set_device(self, index: int) -> None:
        """Make this the current device of the process."""

    @abstractmethod
    def current_device(self) -> int:
        """The index of the current device."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the current device has finished all its work."""

    @abstractmethod
    def memory_allocated(self) -> int:
        """Bytes in use on the current device."""

    @abstractmethod
    def max_memory_allocated(self) -> int:
        """The most bytes that have been in use on the current device at once."""

    @abstractmethod
    def total_memory(self) -> int:
        """The current device's size in bytes."""

    @abstractmethod
    def get_rng_state(self) -> Tensor:
        """The state of the current device's random generator."""

    @abstractmethod
    def set_rng_state(self, state: Tensor) -> None:
        """Restore a state that `get_rng_state` gave."""

    @property
    def device(self) -> torch.device:
        """The current device, for `.to()` and `device=`."""
        return torch.device(self.current_device_name())

    def device_name(self, index: int | None = None) -> str:
        """The name torch knows a device by: "npu:1", or "npu" without an index."""
        return self.device_type if index is None else f"{self.device_type}:{index}"

    def current_device_name(self) -> str:
        """The current device's name in torch, such as "npu:0"."""
        return self.device_name(self.current_device())

    def manual_seed(self, seed: int) -> None:
        """Seed Python, NumPy, and torch on the host and on every device."""
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.manual_seed(seed)

    def seed_device(self, seed: int) -> None:
        """Seed the current device's generator alone. It runs at every step, so it must be cheap."""
        torch.manual_seed(seed)

    def empty_cache(self) -> None:  # noqa: B027
        """Give cached, unused memory back, where the backend keeps any."""

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Restart `max_memory_allocated` from the memory now in use, where the backend can."""

    def set_compile_mode(self, jit_compile: bool = True) -> None:  # noqa: B027
        """Choose between compiling operators online and prebuilt ones, where the backend has both."""

    def set_tf32(self, enabled: bool) -> None:  # noqa: B027
        """Let fp32 matmuls round their inputs, where `capabilities.tf32` says they can."""

    def tune_process(self) -> None:  # noqa: B027
        """Apply process-wide settings that speed training. `accel train` and `fuse=True` call it."""

    def versions(self) -> dict[str, str]:
        """Versions of the vendor's software, for `accel doctor`."""
        return {}

    def communication_backend_name(self) -> str:
        """The library for collectives of device tensors, such as "nccl"."""
        return self.capabilities.collective_backend

    def process_group_backend(self) -> str:
        """The `backend` argument of `init_process_group`, serving both host and device tensors."""
        if self.device_type == "cpu":
            return self.communication_backend_name()
        return f"cpu:gloo,{self.device_type}:{self.communication_backend_name()}"

    def is_bf16_supported(self) -> bool:
        """Whether tensors may be bf16. `capabilities.native_bf16` says whether that is fast."""
        return "bf16" in self.capabilities.dtypes

    def is_fp16_supported(self) -> bool:
        """Whether tensors may be fp16."""
        return "fp16" in self.capabilities.dtypes

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether this error means that the device, or the host, is full."""
        if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            return True
        said = str(error).lower() if isinstance(error, RuntimeError) else ""
        return "out of memory" in said or "can't allocate memory" in said

    def autocast(self, precision: str) -> AbstractContextManager[Any]:
        """Run matmuls in "bf16" or "fp16". "fp32" changes nothing."""
        if precision == "fp32":
            return nullcontext()
        if precision not in ("bf16", "fp16"):
            raise SettingsError(f"autocast takes 'fp32', 'bf16' or 'fp16', not {precision!r}.")
        if precision not in self.capabilities.dtypes:
            raise BackendError(
                f"{self.capabilities.hardware} has no {precision}. Use a precision that `accel plan` offers."
            )
        return torch.autocast(self.device_type, dtype=DTYPES[precision])

    def grad_scaler(self, **options: Any) -> torch.amp.GradScaler:
        """The gradient scaler that knows how this hardware overflows. Takes `GradScaler`'s keywords."""
        return torch.amp.GradScaler(self.device_type, **options)

    def event(self) -> Event | None:
        """An event that is reached once the current stream's queued work is done, or None without streams."""
        if (streams := self._stream_module()) is None:
            return None
        event = streams.Event()
        event.record()
        return event

    def _stream_module(self) -> ModuleType | None:
        """A module with torch's `Stream`, `Event`, `stream` and `current_stream` for these devices.

        With one, batches are copied while the device computes, and the device decides to skip a step.
        """
        return None

    def kernel(self, name: str) -> Callable[..., Any] | None:
        """This backend's fused form of an operation in `accel.ops`, or None to use the portable one."""
        return None

    def fused_optimizer(
        self, kernel: str, groups: list[dict[str, Any]], **options: Any
    ) -> torch.optim.Optimizer:
        """Build an optimizer kernel that belongs to this backend's own library."""
        raise BackendError(f"The {self.name} backend has no optimizer kernel {kernel!r}.")

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask | None = None,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Attention through this backend's best kernel. A query that may see nothing yields zeros.

        Args:
            q: Queries, as [batch, heads, length, width].
            k: Keys. They may have fewer heads, each shared by a group of queries.
            v: Values, with the heads and length of the keys.
            mask: What each query may see. By default, everything.
            scale: The factor of the scores. The default is 1/√width.
            dropout: The probability of dropping an attention weight.

        Example:
            ```python
            out = hw.attention(q, k, v, accel.Mask.causal() & accel.Mask.padding(is_real_token))
            ```
        """
        mask = check_attention_inputs(q, k, v, mask)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return routes.attention(self, q, k, v, mask, scale, dropout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        """Override this to use a vendor's attention kernel. Call the base form for other inputs.

        Args:
            q: Queries, as [batch, heads, length, width]. All inputs have been checked.
            k: Keys, whose heads divide those of the queries.
            v: Values, with the heads and length of the keys.
            mask: What each query may see. A query that sees nothing must yield zeros.
            scale: The factor of the scores.
            dropout: The probability of dropping an attention weight.
        """
        return sdpa_attention(q, k, v, mask, scale, dropout)

    def packed_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths | Sequence[int],
        *,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Attention within each of several sequences that lie end to end, with no padding and no mask.

        Args:
            q: Queries, as [tokens, heads, width]. The result has the same layout.
            k: Keys. They may have fewer heads, each shared by a group of queries.
            v: Values, with the tokens and heads of the keys.
            lengths: Each sequence's number of tokens, on the host.
            causal: Whether a query sees only the keys up to its own.
            scale: The factor of the scores. The default is 1/√width.
            dropout: The probability of dropping an attention weight.

        Example:
            ```python
            out = hw.packed_attention(q, k, v, [5, 2, 9], causal=True)
            ```
        """
        lengths = lengths if isinstance(lengths, Lengths) else Lengths(lengths, q.device)
        check_packed_inputs(q, k, v, lengths)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        if not len(q):
            # Still a function of all three, so that every rank's parameters get a gradient.
            return (q.sum() + k.sum() + v.sum()).to(q.dtype).expand(0, q.shape[1], v.shape[2])
        return routes.packed_attention(self, q, k, v, lengths, lengths, causal, scale, dropout)

    def _attend_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        key_lengths: Lengths,
        causal: bool,
        scale: float,
        dropout: float,
    ) -> Tensor:
        """Override this to use a variable-length kernel. Return `NotImplemented` for other inputs.

        Args:
            q: Queries, as [tokens, heads, width]. Under autocast, all three inputs have its dtype.
            k: Keys, whose heads divide those of the queries.
            v: Values, with the tokens and heads of the keys.
            lengths: The queries of each sequence. None is empty.
            key_lengths: The keys of each sequence. In causal attention they equal `lengths`.
            causal: Whether a query sees only the keys up to its own.
            scale: The factor of the scores.
            dropout: The probability of dropping an attention weight.
        """
        return NotImplemented

    def attention_mask(self, mask: Mask, q_len: int, k_len: int, dtype: torch.dtype | None = None) -> Tensor:
        """`mask` as a dense 4-D tensor in this backend's format, for code that takes no `Mask`."""
        mask, format = as_mask(mask), self.capabilities.mask_format
        if format == "additive" and dtype is not None and not dtype.is_floating_point:
            raise MaskError(f"The {self.name} backend's masks are additive, so {dtype} cannot hold them.")
        return mask.render(format, q_len, k_len, self.device, dtype or torch.float32)

    def __repr__(self) -> str:
        return f"<{self.name} accelerator: {self.capabilities.hardware}>"
