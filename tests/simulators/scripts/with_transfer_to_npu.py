"""A CUDA script, ported as Ascend's guide says: by two imports."""

import shared
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_npu  # noqa: F401
from torch_npu.contrib import transfer_to_npu  # noqa: F401

assert torch.cuda.is_available() and torch.cuda.device_count() == shared.WORLD_SIZE
torch.cuda.set_device(shared.LOCAL_RANK)
if not dist.is_initialized():
    dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(shared.model().cuda(), device_ids=[shared.LOCAL_RANK])
optimizer = torch.optim.Adam(model.parameters(), shared.LR)
x, labels = (column.to(f"cuda:{shared.LOCAL_RANK}") for column in shared.own_rows())
for _ in range(shared.STEPS):
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
shared.report(model.module[0].weight.device, model.module[0].weight)
