"""What each rank reads and holds while a published model is loaded, fine-tuned, saved and exported.

    python -m benchmarks.load_by_shard [--model NAME] [LAYOUT ...]

A phase's figure is its peak resident memory, less what the process held before it touched the model. A tiny
model goes through the same layout first, so that imports are part of that baseline. The figures are the
largest over the ranks. "Read" counts the bytes that a rank takes from the model's files. The export runs in a
new process, and Transformers then loads it and computes the loss that the engine had after its last step.

glibc keeps much of what a rank frees. With MALLOC_MMAP_THRESHOLD_=65536 in the environment it returns that
memory at once, and the figures are those of the live tensors.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

import accel
from accel.models import export, from_transformers
from accel.models.huggingface.tensors import StoredTensor
from accel.testing import run_ranks

Result = TypeVar("Result")

LAYOUTS: dict[str, tuple[int, dict[str, Any]]] = {
    "single": (1, {"engine": "single"}),
    "fsdp2-tensor3": (6, {"engine": "fsdp", "tensor_parallel": 3}),
    "pipeline2-fsdp2": (4, {"engine": "fsdp", "pipeline": 2}),
}
STEPS, ROWS, LENGTH = 3, 4, 16
TEXT = (
    "A checkpoint holds the weights of a model and the state of its optimizer. When the model is larger than "
    "one device, each process reads only the rows that it will keep, and the processes exchange what they "
    "need while they compute. At the end the pieces are written side by side, and a single process joins "
    "them again, one tensor after another, into a folder that any other program can load."
)


def loss_fn(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return model(input_ids=ids, labels=ids, use_cache=False).loss


class Meter:
    def __init__(self) -> None:
        self.hw = accel.get_accelerator("cpu")
        self.baseline = self.hw.memory_allocated()
        self.figures: dict[str, float] = {"baseline": self.baseline}

    def phase(self, name: str, work: Callable[[], Result]) -> Result:
        self.hw.reset_peak_memory()
        result = work()
        self.figures[name] = self.hw.max_memory_allocated() - self.baseline
        return result

    def count_reads(self) -> None:
        copy_to, self.figures["read"] = StoredTensor.copy_to, 0

        def counting(tensor: StoredTensor, out: torch.Tensor, *where: Any) -> None:
            self.figures["read"] += out.numel() * int(tensor.dtype_name.lstrip("BF")) // 8
            copy_to(tensor, out, *where)

        StoredTensor.copy_to = counting  # type: ignore[method-assign, assignment]


def fine_tune(model: str, ids: torch.Tensor, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = {**settings, "backend": "cpu", "precision": "fp32", "lr": 1e-5, "batch": ROWS}
    tiny = accel.prepare(from_transformers(folder / "tiny"), **settings)
    tiny.train_step(tiny.shard(ids % 6), loss_fn)
    tiny.save(folder / "tiny-checkpoint")

    meter = Meter()
    meter.count_reads()
    engine = meter.phase("load", lambda: accel.prepare(from_transformers(model, seq_len=LENGTH), **settings))
    rows = engine.shard(ids)
    losses = meter.phase("train", lambda: [float(engine.train_step(rows, loss_fn)) for _ in range(STEPS)])
    losses.append(float(engine.eval_step(rows, loss_fn)[0]["loss"]))
    meter.phase("save", lambda: engine.save(folder / "checkpoint"))
    return {**meter.figures, "losses": losses}


def export_checkpoint(model: str, folder: Path) -> float:
    export(from_transformers(folder / "tiny"), folder / "tiny-export")
    meter = Meter()
    builder = from_transformers(model)
    meter.phase("export", lambda: export(builder, folder / "export", checkpoint=folder / "checkpoint"))
    return meter.figures["export"]


def save_tiny(model: str, folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(model)
    small = {"vocab_size": 6, "intermediate_size": 6, "num_hidden_layers": 2, "pad_token_id": None}
    config.update(small)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=", ".join(LAYOUTS))
    args = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(TEXT)["input_ids"]
    ids = torch.tensor(tokens[: ROWS * LENGTH]).view(ROWS, LENGTH)
    count = sum(shape.numel() for shape in from_transformers(args.model).shapes.values())
    print(f"{args.model}: {4 * count / 1e6:.0f} MB in fp32, and {16 * count / 1e6:.0f} MB to train.\n")
    columns = ["read", "baseline", "load", "train", "save"]
    print(f"| layout | {' | '.join(columns)} | export | losses | the export's loss |\n{'|---' * 9}|")
    for name in args.layouts:
        size, settings = LAYOUTS[name]
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = Path(scratch)
            save_tiny(args.model, folder / "tiny")
            ranks = run_ranks(fine_tune, size, args.model, ids, settings, folder, timeout=1800)
            sizes = [max(rank[column] for rank in ranks) for column in columns]
            sizes += run_ranks(export_checkpoint, 1, args.model, folder, timeout=1800)
            loss = loss_fn(transformers.AutoModelForCausalLM.from_pretrained(folder / "export"), ids)
        losses = " ".join(f"{one:.5f}" for one in ranks[0]["losses"])
        print(f"| {name} | {' | '.join(f'{size / 1e6:.0f} MB' for size in sizes)} | {losses} | {loss:.5f} |")


if __name__ == "__main__":
    main()
