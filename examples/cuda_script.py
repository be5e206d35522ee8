"""A training script written for CUDA alone. It knows nothing of accel.

accel launch --redirect-cuda --nproc 2 examples/cuda_script.py checkpoint.pt
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.cuda.amp import GradScaler, autocast
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main(checkpoint: str) -> None:
    assert torch.cuda.is_available(), "this script needs a GPU"
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    rank = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(rank)
    device = torch.device(f"cuda:{rank}")
    if distributed:
        dist.init_process_group("nccl")
    torch.manual_seed(0)

    points = torch.randn(256, 8)
    dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
    sampler = DistributedSampler(dataset, shuffle=False) if distributed else None
    rows = 64 // (dist.get_world_size() if distributed else 1)
    loader = DataLoader(dataset, batch_size=rows, sampler=sampler, pin_memory=True)

    network = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2)).cuda()
    model = DistributedDataParallel(network, device_ids=[rank]) if distributed else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    scaler = GradScaler(init_scale=1024.0)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    start.record()
    for epoch in range(8):
        total = torch.zeros((), device="cuda")
        for x, y in loader:
            x, y = x.to(device, non_blocking=True), y.cuda(non_blocking=True)
            optimizer.zero_grad()
            with autocast():
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach() / len(loader)
        if distributed:
            dist.all_reduce(total)
            total /= dist.get_world_size()
        if rank == 0:
            print(f"epoch {epoch} loss {total.item():.4f}")
    end.record()
    torch.cuda.synchronize()

    if rank == 0:
        torch.save(network.state_dict(), checkpoint)
    if distributed:
        dist.barrier(device_ids=[rank])
    network.load_state_dict(torch.load(checkpoint, map_location=f"cuda:{rank}"))
    if rank == 0:
        peak = torch.cuda.max_memory_allocated() / 1e6
        print(f"{start.elapsed_time(end):.0f} ms and {peak:.1f} MB on {torch.cuda.get_device_name()}")
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "checkpoint.pt")
