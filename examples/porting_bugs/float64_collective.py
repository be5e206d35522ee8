"""A metric summed over ranks in float64. Fix: sum it in float32, or on the host."""

import torch
import torch.distributed as dist

import accel

hw = accel.get_accelerator()
dist.init_process_group(hw.communication_backend_name(), store=dist.HashStore(), rank=0, world_size=1)
try:
    dist.all_reduce(torch.tensor([12.5, 4], dtype=torch.float64, device=hw.device))  # breaks: float64
finally:
    dist.destroy_process_group()
