"""A third-party backend. It computes on the host, and its attention kernel takes True as "hidden"."""

import psutil
import torch
from torch import Tensor

from accel import Accelerator, Capabilities, Mask


class ToyAccelerator(Accelerator):
    name = "toy"
    device_type = "cpu"
    capabilities = Capabilities(
        hardware="Toy chip", mask_format="bool-hide", host_memory=True, shared_device=True
    )
    _peak = 0

    def device_count(self) -> int:
        return 1

    def set_device(self, index: int) -> None:
        """Every rank shares the one device."""

    def current_device(self) -> int:
        return 0

    def device_name(self, index: int | None = None) -> str:
        return "cpu"

    def synchronize(self) -> None:
        """Its operations finish before they return."""

    def memory_allocated(self) -> int:
        used = psutil.Process().memory_info().rss
        self._peak = max(self._peak, used)
        return used

    def max_memory_allocated(self) -> int:
        return max(self._peak, self.memory_allocated())

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def get_rng_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
        if mask.has_bias or q.shape[1] != k.shape[1]:
            return super()._attend(q, k, v, mask, scale, dropout)  # What the kernel cannot do, torch does.
        hidden = self.attention_mask(mask, q.shape[2], k.shape[2])
        weights = (q @ k.mT * scale).float().masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0)
        return torch.dropout(weights, dropout, True).to(v.dtype) @ v
