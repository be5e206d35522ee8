"""Data parallel training, in which rank 0 may make one collective too many."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
mesh = dist.device_mesh.init_device_mesh(torch.device("cuda").type, (2,))
start = distribute_tensor(torch.zeros(4, device="cuda"), mesh, [Shard(0)]).normal_().full_tensor()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    loss = model(start + dist.get_rank()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == int(sys.argv[1]) and dist.get_rank() == 0:
        dist.all_reduce(loss.detach())  # stray
