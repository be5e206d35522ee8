"""A tensor made inside the forward pass, with no device. Fix: device=tokens.device."""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()
tokens = torch.randint(50, (2, 8), device=hw.device)
words, places = nn.Embedding(50, 16).to(hw.device), nn.Embedding(8, 16).to(hw.device)
positions = torch.arange(tokens.shape[1])
hidden = words(tokens) + places(positions)  # breaks: host-tensor
