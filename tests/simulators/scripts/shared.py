"""The task that every script here trains on. Like the scripts, it knows nothing of accel."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

STEPS, BATCH, LR = 4, 8, 0.05
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))
OUT = Path(os.environ.get("SCRIPT_OUT", "."))


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def dataset():
    """One batch, so that no library's way of sharding or shuffling changes the result."""
    x = torch.randn(BATCH, 6, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))


def own_rows():
    return [column[RANK::WORLD_SIZE] for column in dataset().tensors]


def report(device, weight):
    """Each rank says where it trained, and the first layer's weight at the end."""
    name = Path(sys.argv[0]).stem
    result = {"device": str(device), "weight": weight.detach().float().cpu().tolist()}
    (OUT / f"{name}-{os.environ.get('RANK', os.environ.get('LOCAL_RANK', 0))}.json").write_text(
        json.dumps(result)
    )
