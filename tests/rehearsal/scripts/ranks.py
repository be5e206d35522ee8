"""Data parallel training, in which rank 0 may make one collective too many."""

import os
import sys

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    loss = model(torch.full((2, 4), float(dist.get_rank()), device="cuda")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == int(sys.argv[1]) and dist.get_rank() == 0:
        dist.all_reduce(loss.detach())  # stray
