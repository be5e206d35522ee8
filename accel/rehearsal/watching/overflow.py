"""Finds the first operator whose finite inputs give a result too large for fp16."""

import torch
from torch import Tensor
from torch._ops import OpOverload

from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.watching.frames import Args, Kwargs
from accel.simulators.operators import tensors_in

_FP16_MAX = torch.finfo(torch.float16).max


class OverflowWatch:
    def __init__(self, journal: JournalWriter, saturates: bool) -> None:
        self._journal, self._saturates = journal, saturates
        self._has_found = False
        # A loss scaler overflows on purpose, to find its scale.
        self.is_scaled = self.in_backward = False

    def is_at_risk(self, operator: OpOverload, arguments: tuple[Args, Kwargs]) -> bool:
        """Asked before the operator runs, since it may overwrite its inputs."""
        if self._has_found or (self.is_scaled and self.in_backward) or operator.is_view:
            return False
        tensors, (args, kwargs) = tensors_in(arguments), arguments
        if not any(each is torch.float16 for each in (kwargs.get("dtype"), *(t.dtype for t in tensors))):
            return False
        numbers = [value for value in (*args, *kwargs.values()) if isinstance(value, float)]
        if any(abs(number) == _FP16_MAX or not abs(number) < torch.inf for number in numbers):
            return False
        return operator.namespace != "c10d" and not any(
            self._is_too_large(tensor, True) for tensor in tensors
        )

    def check(self, operator: OpOverload, result: object) -> None:
        halves = [tensor for tensor in tensors_in(result) if tensor.dtype is torch.float16]
        # Masks are pushed to minus infinity on purpose.
        if not any(self._is_too_large(tensor, self.in_backward) for tensor in halves):
            return
        self._has_found = True
        outcome = (
            "This card gives 65504 and no inf, so a search for inf misses it"
            if self._saturates
            else "It gives inf"
        )
        where, advice = ("", "Use bf16, or keep this part in fp32")
        if self.in_backward:
            where, advice = " of the backward pass", "Scale the loss with hw.grad_scaler(), or use bf16"
        name = operator._schema.name.replace("::", ".")
        message = f"{name} is the first operator{where} to overflow in fp16. {outcome}. {advice}."
        self._journal.report("differs", "fp16-overflow", message)

    def _is_too_large(self, tensor: Tensor, either_sign: bool) -> bool:
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            return False
        if not tensor.numel() or not tensor.untyped_storage().nbytes():
            return False
        values = tensor.detach().to("cpu")
        limit = _FP16_MAX if self._saturates and tensor.dtype is torch.float16 else torch.inf
        return bool(((values.abs() if either_sign else values) >= limit).any())
