"""The first-use checks of a backend's kernels for the operations in `reference`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.backends.kernel_checks import Trial, compare, noise
from accel.ops import reference

# Enough tokens for the kernels that decline a few, and no multiple of their tiles.
_LENGTHS, _WIDTH, _CLASSES = (41, 29), 64, 48
_TOKENS = sum(_LENGTHS)

Operation = Callable[..., Any]


def cases(name: str) -> list[tuple[list[Tensor], list[object]]]:
    """Small calls of an operation: the arguments that get gradients, and those that follow."""
    x, other = noise(2, _TOKENS // 2, _WIDTH, seed=1), noise(2, _TOKENS // 2, _WIDTH, seed=2)
    gain, shift = 1 + noise(_WIDTH, seed=3) / 4, noise(_WIDTH, seed=4)
    matrix, bias = noise(_CLASSES, _WIDTH, seed=5) / 8, noise(_CLASSES, seed=6)
    heads, angles = noise(2, 2, 9, _WIDTH, seed=7), noise(1, 1, 9, _WIDTH // 2, seed=8)
    known: dict[str, list[tuple[list[Tensor], list[object]]]] = {
        "layer_norm": [([x, gain, shift], [1e-2])],
        "rms_norm": [([x, gain], [1e-2])],
        "gelu": [([x], ["none"]), ([x], ["tanh"])],
        "swiglu": [([x, other], [])],
        "linear": [([x, matrix, bias], [])],
        "rotary": [([heads], [part.cos(), part.sin()]) for part in (angles, angles[..., :8])],
        "linear_cross_entropy": [([x.flatten(0, 1), matrix, bias], [_targets()])],
    }
    return known[name]


OPERATIONS = ("layer_norm", "rms_norm", "gelu", "swiglu", "linear", "rotary", "linear_cross_entropy")


def call(operation: Operation, rest: list[object], *inputs: Tensor) -> Tensor:
    placed = [value.to(inputs[0].device) if isinstance(value, Tensor) else value for value in rest]
    return operation(*inputs, *placed)


def _targets() -> Tensor:
    return (torch.arange(_TOKENS) * 5 % _CLASSES).index_fill(0, torch.tensor([0, 7]), reference.IGNORED)


def _both(hw: Accelerator, name: str, use: Callable[..., Tensor]) -> tuple[Operation, Operation]:
    return partial(use, hw.kernel(name)), partial(use, getattr(reference, name))


def _operation(name: str, hw: Accelerator, device: torch.device, dtype: torch.dtype) -> None:
    for inputs, rest in cases(name):
        kernel, plain = _both(hw, name, call)
        compare(partial(kernel, rest), partial(plain, rest), inputs, device, dtype)


def _multiply_into(hw: Accelerator, device: torch.device, dtype: torch.dtype) -> None:
    def use(multiply: Operation, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return multiply(out, a, b, True)

    shapes = (_TOKENS, _CLASSES), (_TOKENS, _WIDTH), (_WIDTH, _CLASSES)
    inputs = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    compare(*_both(hw, "multiply_into", use), inputs, device, dtype, gradients=False)


def _cross_entropy_rows(hw: Accelerator, device: torch.device, dtype: torch.dtype) -> None:
    def use(loss: Operation, logits: Tensor) -> Tensor:
        losses = call(loss, [_targets(), torch.tensor(4.0, dtype=torch.float32)], logits)
        return losses if losses is NotImplemented else torch.cat([losses, logits.float().flatten()])

    inputs = [noise(_TOKENS, _CLASSES, seed=1)]
    compare(*_both(hw, "cross_entropy_rows", use), inputs, device, dtype, gradients=False)


def _transformer_block(hw: Accelerator, device: torch.device, dtype: torch.dtype) -> None:
    def use(block: Operation, hidden: Tensor, *weights: Tensor) -> Tensor:
        options = {"heads": 2, "causal": True, "norm_first": True, "eps": 1e-5, "approximate": "tanh"}
        return block(hidden, weights, _LENGTHS, **options)

    def linear(outputs: int, inputs: int) -> list[Tensor]:
        return [noise(outputs, inputs, seed=outputs + inputs) / 8, noise(outputs, seed=inputs) / 8]

    norm = [1 + noise(_WIDTH, seed=1) / 4, noise(_WIDTH, seed=2) / 4]
    attention = [*linear(3 * _WIDTH, _WIDTH), *linear(_WIDTH, _WIDTH)]
    mlp = [*linear(2 * _WIDTH, _WIDTH), *linear(_WIDTH, 2 * _WIDTH)]
    inputs = [noise(_TOKENS, _WIDTH, seed=3), *norm, *attention, *norm, *mlp]
    compare(*_both(hw, "transformer_block", use), inputs, device, dtype)


OPERATION_TRIALS: dict[str, Trial] = {
    **{name: partial(_operation, name) for name in OPERATIONS},
    "multiply_into": _multiply_into,
    "cross_entropy_rows": _cross_entropy_rows,
    "transformer_block": _transformer_block,
}
