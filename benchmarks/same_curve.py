"""Draws the README's picture: one recipe's loss on several backends and engines.

    python -m benchmarks.same_curve

Both simulators must be set up.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from matplotlib.figure import Figure

PICTURE = Path(__file__).parents[1] / "docs" / "same-curve.png"
RECIPE = (
    "--tokenizer chars --layers 2 --hidden 64 --seq-len 32 --batch 12 --steps 100 --lr 3e-3 --clip 1 "
    "--split 100 0 0 --precision fp32"
)
LAYOUTS = {
    "cpu, 1 process": "--backend cpu",
    "cpu, ZeRO 3 on 2": "--backend cpu --nproc 2 --zero 3",
    "sim-cuda, fsdp on 2": "--backend sim-cuda --nproc 2 --engine fsdp",
    "sim-npu, micro-batches of 5": "--backend sim-npu --micro-batch 5",
}


def losses_under(flags: str, text: Path, out: Path) -> list[float]:
    words = [*RECIPE.split(), *flags.split(), "--data", str(text), "--out", str(out)]
    subprocess.run([sys.executable, "-m", "accel", "train", *words], check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "manual.txt")
        text.write_text(" ".join(topics.values()), "utf-8")
        curves = {
            name: losses_under(flags, text, Path(scratch, str(number)))
            for number, (name, flags) in enumerate(LAYOUTS.items())
        }
    (first, reference), *others = curves.items()
    gap = max(
        abs(loss - expected) for _, curve in others for loss, expected in zip(curve, reference, strict=True)
    )
    figure = Figure(figsize=(7, 3.2), dpi=110, layout="constrained")
    axes, steps = figure.subplots(), range(1, len(reference) + 1)
    axes.plot(steps, reference, color="0.35", linewidth=1, label=first)
    # The curves coincide, so each of the others is marked at every third step.
    for offset, ((name, curve), marker) in enumerate(zip(others, "os^", strict=True)):
        axes.plot(steps[offset::3], curve[offset::3], marker, markersize=4, label=name)
    axes.set(xlabel="step", ylabel="training loss", title=f"The largest gap between the curves is {gap:.0e}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PICTURE)
    print(f"largest gap {gap:.1e}; wrote {PICTURE}")


if __name__ == "__main__":
    main()
