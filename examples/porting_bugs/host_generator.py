"""A generator belongs to one device. Fix: torch.Generator(hw.device)."""

import torch

import accel

hw = accel.get_accelerator()
generator = torch.Generator().manual_seed(0)
chances = torch.ones(10, device=hw.device)
token = torch.multinomial(chances, 1, generator=generator)  # breaks: host-generator
