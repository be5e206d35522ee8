"""Code that takes every accelerator for a GPU. Fix: model.to(hw.device)."""

import torch
from torch import nn

import accel

hw = accel.get_accelerator()
model = nn.Linear(4, 2)
if hw.device.type != "cpu":
    model.cuda()  # breaks: cuda
model(torch.ones(4, device=hw.device))
