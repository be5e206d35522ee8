"""Tensor.to returns a copy, unlike Module.to. Fix: labels = labels.to(hw.device)."""

import torch
import torch.nn.functional as F

import accel

hw = accel.get_accelerator()
logits = torch.randn(4, 3, device=hw.device)
labels = torch.tensor([0, 2, 1, 1])
labels.to(hw.device)
loss = F.cross_entropy(logits, labels)  # breaks: host-tensor
