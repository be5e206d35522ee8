"""Module.zero_grad drops the tensors that a fused optimizer reads. Fix: optimizer.zero_grad()."""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()
model = nn.Linear(4, 1).to(hw.device)
if hw.device.type == "npu":
    from torch_npu.optim import NpuFusedAdamW as AdamW
else:
    from torch.optim import AdamW

optimizer = AdamW(model.parameters())
for _ in range(2):
    model.zero_grad()
    model(torch.ones(4, device=hw.device)).backward()
    optimizer.step()  # breaks: fused-optimizer
