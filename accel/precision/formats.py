"""The number format behind each precision."""

import torch

from accel.backends.base import DTYPES


def compute_format(precision: str) -> str:
    """What matmuls run in: "fp32", "bf16" or "fp16"."""
    return precision.removesuffix("-master")


def half_dtype(precision: str) -> torch.dtype | None:
    return None if precision == "fp32" else DTYPES[compute_format(precision)]
