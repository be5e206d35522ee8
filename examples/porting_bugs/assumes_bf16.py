"""The first generation has no bf16. Fix: ask hw.is_bf16_supported().

Run with ACCEL_SIM_PROFILE=910a
"""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()
model = nn.Linear(4, 2).to(hw.device, torch.bfloat16)  # breaks: bf16
model(torch.ones(1, 4, device=hw.device, dtype=torch.bfloat16))
