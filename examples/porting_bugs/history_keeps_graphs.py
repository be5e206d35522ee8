"""Each stored loss keeps its activations. Fix: evaluate under torch.no_grad().

Run with ACCEL_SIM_MEMORY=32MB
"""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()
model = nn.Linear(16, 1024).to(hw.device)
rows = torch.ones(256, 16, device=hw.device)
losses = [model(rows).square().mean() for _ in range(64)]  # breaks: out-of-memory
