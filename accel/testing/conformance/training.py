"""Checks of the optimizers and of short training runs, against plain PyTorch on the host."""

import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import accel
from accel.backends.base import Accelerator
from accel.errors import SettingsError
from accel.testing.conformance.check import (
    TOLERANCE,
    Check,
    NotApplicable,
    expect,
    expect_close,
    noise,
    require_dtype,
)
from accel.testing.processes import run_ranks

_STEPS, _LR, _VOCABULARY = 6, 3e-3, 48
_ADAMS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
# Each way in which gradients are divided before the update, and the settings that cause it.
_DIVISIONS: dict[str, dict[str, Any]] = {
    "whole gradients": {},
    "clipping": {"clip": 0.1},
    "counting": {},
    "unscaling": {"precision": "fp16", "initial_loss_scale": 256.0},
}
Batch = dict[str, Tensor]


def adam_kernels(hw: Accelerator) -> str:
    """Every kernel that the planner accepts here gives torch.optim's weights, also from divided gradients."""
    notes = []
    for kernel in dict.fromkeys(("multi-tensor", *hw.capabilities.optimizer_kernels)):
        for rule in _ADAMS:
            try:
                for division in _DIVISIONS:
                    _compare_adam(hw, kernel, rule, division)
                notes.append(f"{kernel} {rule}")
            except SettingsError:
                if kernel == "multi-tensor":
                    raise
                notes.append(f"not available: {kernel} {rule}")
    return ", ".join(notes)


def _compare_adam(hw: Accelerator, kernel: str, rule: str, division: str) -> None:
    settings = _DIVISIONS[division]
    precision = settings.get("precision", "fp32")
    if precision not in hw.capabilities.dtypes:
        return

    def layer() -> nn.Linear:
        made = nn.Linear(8, 4, bias=False)
        made.load_state_dict({"weight": noise(4, 8, seed=1)})
        return made

    # With a small eps Adam takes the same step whatever the size of the gradients, which would hide a fault.
    options: dict[str, Any] = {"lr": 0.3, "betas": (0.8, 0.9), "weight_decay": 0.2, "eps": 1.0}
    engine = _prepare(hw.name, layer(), optimizer=rule, optimizer_kernel=kernel, **options, **settings)
    expected = layer()
    optimizer = _ADAMS[rule](expected.parameters(), foreach=False, **options)
    for step in range(3):
        rows = noise(5, 8, seed=step)
        loss = engine(rows.to(hw.device)).square().mean()
        engine.backward(loss, count=len(rows) if division == "counting" else None)
        engine.step()
        optimizer.zero_grad()
        expected(rows).square().mean().backward()
        nn.utils.clip_grad_norm_(expected.parameters(), settings.get("clip", math.inf))
        optimizer.step()
    what = f"the weights after {rule} by {kernel} with {division}"
    expect_close(what, engine.state_dict()["weight"], expected.weight, TOLERANCE[precision])


def lamb_and_bert_adam(hw: Accelerator) -> None:
    """The expected numbers come from each rule's formula."""
    lamb = partial(accel.optim.Lamb, lr=0.1, weight_decay=0.01)
    cases = (
        ("LAMB", lamb, [1.0, 2.0, 3.0], [0.1, -0.2, 0.3], 2, [0.881227, 2.117772, 2.880559]),
        ("BertAdam", partial(accel.optim.BertAdam, lr=0.1), [1.0, 1.0], [1.0, 1.0], 2, [0.2572, 0.2572]),
    )
    for name, build, start, gradient, steps, expected in cases:
        weight = torch.tensor(start, device=hw.device, requires_grad=True)
        optimizer = build([weight])
        for _ in range(steps):
            weight.grad = torch.tensor(gradient, device=hw.device)
            optimizer.step()
        expect_close(f"the weights after {name}", weight, expected, 3e-4)


def curve(precision: str, hw: Accelerator) -> str:
    require_dtype(hw, precision.removesuffix("-master"))
    return _compare_curve(_train(hw.name, precision), precision)


def curve_on_two_ranks(hw: Accelerator) -> str:
    if "ddp" in hw.capabilities.unsupported_engines:
        raise NotApplicable(hw.capabilities.unsupported_engines["ddp"])
    if not hw.capabilities.shared_device and hw.device_count() < 2:
        raise NotApplicable("needs two devices")
    first, second = run_ranks(_train, 2, hw.name, "fp32", "ddp", backend=hw.name)
    expect(first == second, f"the ranks report different losses: {first} and {second}")
    return _compare_curve(first, "fp32")


def resume(hw: Accelerator) -> None:
    """With dropout, so that the device's generator must come back too."""
    first, second = (_prepare(hw.name, _model(dropout=0.1), lr=_LR) for _ in range(2))
    first.train_step(_batch(0), _loss)
    with tempfile.TemporaryDirectory(prefix="accel-check-") as folder:
        first.save(Path(folder) / "checkpoint")
        second.load(Path(folder) / "checkpoint")
    curves = []
    for leftover_seed, run in enumerate((first, second)):
        hw.manual_seed(leftover_seed)
        curves.append([float(run.train_step(_batch(step), _loss)) for step in (1, 2)])
    whole, resumed = curves
    expect_close("the loss after a resume", torch.tensor(resumed), whole, 1e-5)


def _prepare(backend: str, model: nn.Module, **settings: Any) -> "accel.Engine":
    return accel.prepare(model, backend=backend, **{"precision": "fp32", "engine": "single", **settings})


def _model(dropout: float = 0.0) -> nn.Module:
    return accel.models.build_model(
        "gpt2", layers=2, hidden=64, heads=2, seq_len=16, vocab_size=_VOCABULARY, dropout=dropout
    )


def _batch(step: int) -> Batch:
    """Rows that count upwards, which a few steps begin to learn."""
    tokens = (torch.arange(17) + 7 * torch.arange(5)[:, None] + step) % _VOCABULARY
    return {"input_ids": tokens[:, :-1].contiguous(), "labels": tokens[:, 1:].contiguous()}


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)["loss"]


def _train(backend: str, precision: str, engine: str = "single") -> list[float]:
    settings = {"lr": _LR, "clip": 1.0, "micro_batch": 2, "precision": precision, "engine": engine}
    # A scale this low does not overflow, so no step is skipped.
    scale = {"initial_loss_scale": 256.0} if precision.startswith("fp16") else {}
    run = _prepare(backend, _model(), **settings, **scale)
    return [float(run.train_step(run.shard(_batch(step)), _loss)) for step in range(_STEPS)]


def _compare_curve(losses: list[float], precision: str) -> str:
    # Selecting it makes the host's tensors the cpu backend's, even beside a plug-in that computes there.
    accel.get_accelerator("cpu")
    model, expected = _model(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LR, weight_decay=0.0)
    for step in range(_STEPS):
        optimizer.zero_grad()
        loss = _loss(model, _batch(step))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    tolerance = TOLERANCE["fp32" if precision == "fp32" else "fp16"]
    error = expect_close("the loss curve", torch.tensor(losses), expected, tolerance)
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}, within {error:.0e} of the CPU's"


CHECKS = (
    Check("optimizers: Adam kernels", adam_kernels),
    Check("optimizers: LAMB, BertAdam", lamb_and_bert_adam),
    *(Check(f"training {name}", partial(curve, name)) for name in ("fp32", "bf16", "fp16", "fp16-master")),
    Check("training on two ranks", curve_on_two_ranks),
    Check("save and resume", resume),
)
