"""A plain attribute does not move with its module. Fix: register_buffer."""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()


class Normalize(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = torch.tensor([0.5, 0.4, 0.3])

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels - self.mean  # breaks: host-tensor


Normalize().to(hw.device)(torch.rand(4, 3, device=hw.device))
