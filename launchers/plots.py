"""Loss curves as a picture."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from accel.printing import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

Metrics = Sequence[Mapping[str, Any]]

_MAX_POINTS = 4000
_DASHES = ("-", "--", "-.", ":")  # curves that coincide stay visible


def plot_losses(
    runs: Mapping[str, Metrics], path: str | os.PathLike[str], first_difference: int | None = None
) -> None:
    """Each run's training loss as a line and its validation loss as dots. The suffix picks the format."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    # Names are the user's text: no TeX and no mathtext, whatever their matplotlibrc says.
    with matplotlib.rc_context({"text.usetex": False, "text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
        axes = figure.subplots()
        legend: list[tuple[Artist, str]] = []
        for index, (name, metrics) in enumerate(runs.items()):
            legend += _draw_run(axes, metrics, index, None if len(runs) == 1 else _short(name))
        if first_difference is not None:
            legend.append(
                (
                    axes.axvline(first_difference, color="0.3", linewidth=1),
                    f"they first differ at step {first_difference:,}",
                )
            )
        axes.set(xlabel="step", ylabel="loss")
        axes.set_title(
            _short(next(iter(runs))) if len(runs) == 1 else "training (lines) and validation (dots)"
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if legend:
            axes.legend(*zip(*legend, strict=True), loc="upper right", framealpha=0.9)
        picture = io.BytesIO()
        figure.savefig(picture, format=Path(path).suffix[1:] or "png")
    Path(path).write_bytes(picture.getvalue())


def _draw_run(axes: Axes, metrics: Metrics, index: int, name: str | None) -> list[tuple[Artist, str]]:
    color = f"C{index}"
    legend: list[tuple[Artist, str]] = []
    steps, losses = _series(metrics, "loss")
    if len(steps):
        window, stride = max(1, len(steps) // 100), math.ceil(len(steps) / _MAX_POINTS)
        if window > 1:
            axes.plot(steps[::stride], losses[::stride], color=color, alpha=0.2, linewidth=0.6)
        (line,) = axes.plot(
            steps[::stride],
            _smoothed(losses, window)[::stride],
            color=color,
            linestyle=_DASHES[index % len(_DASHES)],
            marker="." if len(steps) == 1 else "",
        )
        legend.append((line, name or "training" + f" (mean of {window // 2 * 2 + 1} steps)" * (window > 1)))
    steps, losses = _series(metrics, "val_loss")
    if len(steps):
        (dots,) = axes.plot(steps, losses, "o", color=color if name else "C1", markeredgecolor="white")
        if not name:
            legend.append((dots, f"validation (last {losses[-1]:.4g})"))
    return legend


def _series(metrics: Metrics, key: str) -> tuple[np.ndarray, np.ndarray]:
    points = [(line["step"], line[key]) for line in metrics if isinstance(line.get(key), int | float)]
    steps, values = np.array(points, float).reshape(-1, 2).T
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """A centred mean, which narrows at the start so that the first steep fall keeps its shape."""
    indices = np.arange(len(values))
    reach = np.minimum(window // 2, indices)
    low, high = indices - reach, np.minimum(indices + reach + 1, len(values))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[high] - sums[low]) / (high - low)


def _short(name: str) -> str:
    name = printable(" ".join(name.split()))
    return name if len(name) <= 50 else "…" + name[-49:]
