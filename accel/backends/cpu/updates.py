"""The optimizers' passes over many tensors, without temporaries."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accel.backends.cpu.library import address, run, takes


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors or not takes(*tensors) or not all(map(Tensor.is_contiguous, tensors)):
        return NotImplemented
    spans = array("q", [field for tensor in tensors for field in (address(tensor), tensor.numel())])
    squares = tensors[0].new_empty(len(tensors))
    run("squared_norms", len(tensors), spans.buffer_info()[0], squares)
    return squares


def lamb_direction(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    first: Sequence[Tensor],
    second: Sequence[Tensor],
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> tuple[Callable[[Tensor, float], None], Tensor]:
    """Advance the moments. Return `move(trust, rate)`, and a row of (|p|², |u|²) for each tensor."""
    rows = list(zip(params, grads, first, second, strict=True))
    if not all(
        takes(*row) and all(t.is_contiguous() and t.shape == row[0].shape for t in row) for row in rows
    ):
        return NotImplemented
    squares = params[0].new_empty(len(rows), 2)
    for row, sums in zip(rows, squares, strict=True):
        run("lamb_measure", row[0].numel(), *row, *map(float, (*betas, eps, decay)), sums)

    def move(trust: Tensor, rate: float) -> None:
        for (param, _, m, v), ratio in zip(rows, trust.tolist(), strict=True):
            run("lamb_move", param.numel(), param, m, v, *map(float, (eps, decay, -rate * ratio)))
        # Autograd must learn that weights it saved have changed.
        torch.autograd.graph.increment_version(params)

    return move, squares
