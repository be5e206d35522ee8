"""The state of the card that this process simulates. torch allows a process only one kind."""

import json
import os
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch

from accel.backends.ranks import ranks_from
from accel.simulators import rules
from accel.simulators.profiles import Profile


class Card:
    simulator: str
    device_type: str
    profile: Profile

    def __init__(self) -> None:
        # How many operators have run on the device.
        self.operators = 0
        # The status flag of a card that saturates: set by an overflow, and kept until cleared.
        self.overflowed = False
        self._own_index: int | None = None

    def configure(self, simulator: str, device_type: str, profile: Profile) -> None:
        self.simulator = rules.simulator = simulator
        self.device_type, self.profile = device_type, profile
        self.overflowed = False
        self._unsupported = _unsupported_dtypes(device_type, profile.name)
        missing = [] if profile.has_float64 else [torch.float64, torch.complex128]
        self._missing = frozenset(missing + ([] if profile.has_bf16 else [torch.bfloat16]))

    def check_index(self, index: int) -> None:
        if index == self._own_index:
            return
        ranks = ranks_from(os.environ)
        if ranks.local_world_size > 1 and index != ranks.local_rank:
            explanation = (
                f"Local rank {ranks.local_rank} used {self.device_type}:{index}, which is another rank's. On "
                "real cards they would share its memory, and collectives would fail. Select the device of "
                "LOCAL_RANK before using any: hw.set_device(int(os.environ['LOCAL_RANK']))."
            )
            rules.refuse(rules.broken("other-device", explanation))
        self._own_index = index

    def check_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in self._missing:
            return
        if dtype is torch.bfloat16:
            name = self.profile.device_name
            raise rules.broken("bf16", f"{name} has no bfloat16. Use fp16 unless hw.is_bf16_supported().")
        raise rules.broken(
            "float64",
            f"{self.profile.device_name} does not compute in {dtype}. Convert with .float() before the "
            "tensor reaches the device (NumPy arrays are float64 by default), or keep this part on the host.",
        )

    def check_operator_dtype(self, operator: str, dtype: torch.dtype) -> None:
        if dtype in self._unsupported.get(operator, ()):
            raise rules.broken(
                "dtype",
                f"{self.profile.device_name} has no kernel of aten.{operator} for {dtype}. Convert the input "
                "to float32 (a complex one with torch.view_as_real), or keep this part on the host.",
            )


@cache
def _unsupported_dtypes(driver: str, profile: str) -> dict[str, frozenset[torch.dtype]]:
    cards = json.loads((Path(__file__).parent / driver / "unsupported_dtypes.json").read_text("utf-8"))[
        "cards"
    ]
    table = cards.get(profile) or cards["all"]
    return {name: frozenset(getattr(torch, dtype) for dtype in text.split()) for name, text in table.items()}


CARD = Card()


def refuse_numpy() -> None:
    """torch refuses too, but without the user's line, and not for every kind of simulated device."""
    convert = torch.Tensor.numpy

    @wraps(convert)
    def numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
        if not force and tensor.device.type == CARD.device_type:
            explanation = (
                f"can't convert {tensor.device} device type tensor to numpy. Copy it to the host first: "
                ".cpu().numpy()."
            )
            rules.refuse(rules.broken("numpy", explanation, rules.NumpyError))
            tensor = tensor.cpu()
        return convert(tensor, force=force)

    torch.Tensor.numpy = numpy  # type: ignore[method-assign, assignment]
