"""The first generation saturates, so a search for inf finds nothing. Fix: hw.grad_scaler().

Run with ACCEL_SIM_PROFILE=910a
"""

import torch

import accel

hw = accel.get_accelerator()
weight = torch.ones(4, dtype=torch.float16, device=hw.device, requires_grad=True)
((weight * 4).float().sum() * 2**15).backward()
assert not weight.grad.isfinite().all(), "the overflow went unnoticed"  # breaks: own check
