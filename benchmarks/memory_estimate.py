"""The planner's memory estimate against the measured peak of tensor memory.

    python benchmarks/memory_estimate.py [--backend NAME] [--only TEXT] [--held-out SEED]

Each run takes three steps and reports the fullest rank. A device's own allocator gives the peak. torch keeps
no such count on the host, so there a counting allocator is compiled and put in its place; that needs c++.
Without --held-out these are the runs that the estimate was developed against. With it, ten others are drawn
from the seed. A seed whose results have led to a change of the estimate is spent: take a new one.
Exits 1 if any estimate is off by more than 10%.
"""

import argparse
import ctypes
import gc
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

import accel
from accel.engines.prepare import build_engine
from accel.errors import SettingsError
from accel.models.builder import model_builder
from accel.parallel.spec import Builder
from accel.parallel.state import shape_of
from accel.plan.machine import describe
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.plan.settings import Settings
from accel.testing import run_ranks

TOLERANCE = 0.1
COUNTING_ALLOCATOR = r"""
#include <c10/core/CPUAllocator.h>
#include <atomic>
#include <cstdlib>

static std::atomic<long> live, peak;

// Each block's size lies in the 64 bytes before it.
static void release(void* data) {
  if (!data) return;
  long* block = static_cast<long*>(data) - 8;
  live -= *block;
  std::free(block);
}

static struct Counting : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    long* block = static_cast<long*>(std::aligned_alloc(64, (size + 127) / 64 * 64));
    long now = live += *block = size, seen = peak;
    while (now > seen && !peak.compare_exchange_weak(seen, now)) {}
    return {block + 8, block + 8, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} counting;

extern "C" void install() { c10::SetCPUAllocator(&counting, 1); }
extern "C" long memory_allocated() { return live; }
extern "C" long max_memory_allocated() { return peak; }
extern "C" void reset_peak_memory() { peak = live.load(); }
"""

# Sizes at which the model's state, the activations or the vocabulary take most memory, and one between.
SIZES = {
    "wide": {"layers": 4, "hidden": 256, "heads": 4, "seq_len": 32, "micro_batch": 2, "vocab": 512},
    "long": {"layers": 4, "hidden": 128, "heads": 4, "seq_len": 128, "micro_batch": 8, "vocab": 256},
    "vocab": {"layers": 2, "hidden": 128, "heads": 4, "seq_len": 64, "micro_batch": 4, "vocab": 16384},
    "mixed": {"layers": 6, "hidden": 192, "heads": 6, "seq_len": 96, "micro_batch": 3, "vocab": 4001},
}
# Transformers' own classes, by their model type.
TRANSFORMERS = ("llama", "qwen3")
# Ranks, family, size, and what differs from fp32 with one micro-batch a step.
Run = tuple[int, str, str, dict[str, Any]]
RUNS: list[Run] = [
    (1, "gpt2", "wide", {}),
    (1, "gpt2", "long", {}),
    (1, "gpt2", "vocab", {}),
    (1, "gpt2", "long", {"micro_batch": 32}),
    (1, "neox", "long", {"accumulation": 2}),
    (1, "internlm", "long", {"kv_heads": 2}),
    (1, "bert", "long", {}),
    (1, "bert", "vocab", {"accumulation": 2}),
    (1, "gpt2", "long", {"precision": "bf16"}),
    (1, "neox", "vocab", {"precision": "bf16", "accumulation": 2}),
    (1, "internlm", "long", {"precision": "fp16"}),
    (1, "gpt2", "wide", {"precision": "fp16-master"}),
    (1, "bert", "long", {"precision": "fp16-master", "accumulation": 2}),
    (1, "gpt2", "long", {"dropout": 0.1}),
    (1, "internlm", "long", {"checkpoint_activations": True}),
    (1, "neox", "long", {"tile_linear": 4}),
    (1, "gpt2", "long", {"soft_prompt": 10}),
    (1, "bert", "wide", {"optimizer": "lamb"}),
    (1, "bert", "wide", {"optimizer": "bert-adam"}),
    (1, "internlm", "mixed", {"kv_heads": 2, "accumulation": 3}),
    (1, "bert", "mixed", {"dropout": 0.1, "checkpoint_activations": True}),
    (2, "gpt2", "wide", {"engine": "ddp"}),
    (2, "internlm", "wide", {"engine": "ddp", "accumulation": 2}),
    (2, "bert", "long", {"engine": "ddp", "precision": "bf16"}),
    (2, "neox", "wide", {"engine": "ddp", "delay_allreduce": True}),
    (2, "gpt2", "wide", {"engine": "fsdp"}),
    (2, "internlm", "long", {"engine": "fsdp", "precision": "bf16"}),
    (2, "neox", "vocab", {"engine": "fsdp", "accumulation": 2}),
    (2, "gpt2", "long", {"pipeline": 2, "accumulation": 4}),
    (2, "neox", "vocab", {"pipeline": 2, "accumulation": 2}),
    (2, "internlm", "long", {"tensor_parallel": 2}),
    (2, "gpt2", "vocab", {"tensor_parallel": 2}),
    (2, "gpt2", "wide", {"zero": 0}),
    (2, "neox", "wide", {"zero": 1, "bucket_mb": 2}),
    (2, "bert", "long", {"zero": 1, "precision": "bf16"}),
    (2, "gpt2", "long", {"zero": 2, "accumulation": 2}),
    (2, "internlm", "wide", {"zero": 2, "precision": "bf16"}),
    (2, "gpt2", "wide", {"zero": 3}),
    (2, "neox", "long", {"zero": 3, "precision": "bf16"}),
    (2, "gpt2", "mixed", {"zero": 1, "accumulation": 2}),
    (2, "bert", "mixed", {"zero": 3, "bucket_mb": 1, "checkpoint_activations": True}),
    (2, "internlm", "mixed", {"pipeline": 2, "accumulation": 3, "checkpoint_activations": True}),
    (2, "neox", "mixed", {"tensor_parallel": 2, "accumulation": 2}),
    (3, "internlm", "mixed", {"engine": "fsdp", "checkpoint_activations": True, "optimizer": "lamb"}),
    (3, "neox", "mixed", {"pipeline": 3, "accumulation": 6}),
    (2, "gpt2", "long", {"pipeline": 2, "accumulation": 20, "micro_batch": 2}),
    (3, "gpt2", "mixed", {"zero": 2, "bucket_mb": 1}),
    (4, "bert", "wide", {"pipeline": 2, "zero": 1, "accumulation": 2}),
    (4, "gpt2", "long", {"pipeline": 2, "tensor_parallel": 2, "accumulation": 2}),
    (2, "neox", "wide", {"tensor_parallel": 2, "precision": "bf16"}),
    (2, "internlm", "vocab", {"tensor_parallel": 2, "precision": "bf16", "accumulation": 2}),
    (2, "gpt2", "mixed", {"pipeline": 2, "precision": "bf16", "accumulation": 4}),
    (2, "gpt2", "vocab", {"engine": "fsdp", "precision": "bf16"}),
    (2, "neox", "mixed", {"engine": "fsdp", "precision": "bf16", "offload": "all", "accumulation": 2}),
    (2, "internlm", "wide", {"engine": "fsdp", "offload": "all"}),
    (4, "gpt2", "wide", {"engine": "fsdp", "tensor_parallel": 2}),
    (4, "internlm", "long", {"engine": "fsdp", "tensor_parallel": 2, "precision": "bf16"}),
    (4, "neox", "vocab", {"engine": "fsdp", "tensor_parallel": 2, "precision": "bf16", "accumulation": 2}),
    (4, "gpt2", "vocab", {"engine": "fsdp", "pipeline": 2, "accumulation": 4}),
    (4, "internlm", "mixed", {"engine": "fsdp", "pipeline": 2, "precision": "bf16", "accumulation": 3}),
    (4, "neox", "wide", {"shards": 2, "accumulation": 2}),
    (4, "bert", "mixed", {"shards": 2, "precision": "bf16"}),
    (4, "gpt2", "wide", {"engine": "ddp", "tensor_parallel": 2, "precision": "bf16", "accumulation": 2}),
    (4, "internlm", "wide", {"engine": "ddp", "pipeline": 2, "accumulation": 2}),
    (4, "neox", "vocab", {"engine": "ddp", "pipeline": 2, "precision": "bf16", "accumulation": 4}),
    (1, "llama", "long", {}),
    (1, "qwen3", "long", {"precision": "bf16"}),
    (1, "llama", "vocab", {"precision": "bf16", "accumulation": 2}),
    (1, "qwen3", "vocab", {}),
    (2, "llama", "long", {"engine": "fsdp", "precision": "bf16"}),
    (2, "qwen3", "mixed", {"engine": "fsdp", "precision": "bf16", "checkpoint_activations": True}),
    (2, "qwen3", "long", {"tensor_parallel": 2}),
    (2, "llama", "vocab", {"tensor_parallel": 2, "precision": "bf16"}),
    (2, "qwen3", "mixed", {"pipeline": 2, "precision": "bf16", "accumulation": 3}),
]
# Each draw has one run of each of these layouts.
HELD_OUT_LAYOUTS: list[tuple[int, dict[str, Any]]] = [
    (1, {}),
    (2, {"engine": "fsdp"}),
    (2, {"tensor_parallel": 2}),
    (2, {"pipeline": 2}),
    (4, {"engine": "fsdp", "tensor_parallel": 2}),
    (4, {"engine": "fsdp", "pipeline": 2}),
    (4, {"shards": 2}),
    (4, {"engine": "ddp", "tensor_parallel": 2}),
    (4, {"engine": "ddp", "pipeline": 2}),
    (8, {"engine": "fsdp", "pipeline": 2, "tensor_parallel": 2}),
]


def held_out(seed: int) -> list[Run]:
    """Random families, sizes, precisions and batches. No width or vocabulary is one of those in SIZES."""
    pick = random.Random(seed).choice
    runs = []
    for ranks, layout in HELD_OUT_LAYOUTS:
        options = {
            "layers": pick([4, 5, 6, 8]),
            "hidden": pick([160, 224, 288, 320]),
            "heads": 4,
            "seq_len": pick([48, 80, 112, 160]),
            "vocab": pick([1000, 3000, 6000, 10000]),
            "micro_batch": pick([1, 2, 4, 6]),
            "accumulation": pick([2, 3, 4] if "pipeline" in layout else [1, 2, 3]),
            "precision": pick(["fp32", "bf16"]),
        }
        if pick([False, False, True]):
            options["checkpoint_activations"] = True
        runs.append((ranks, pick(["gpt2", "neox", "internlm", "bert"]), "drawn", layout | options))
    return runs


def compile_allocator(folder: Path) -> str:
    root, library = Path(torch.__file__).parent, folder / "counting.so"
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    command = ["c++", "-x", "c++", "-", *flags, "-lc10", "-o", str(library)]
    subprocess.run(command, input=COUNTING_ALLOCATOR, text=True, check=True)
    return str(library)


def counting_allocator(library: str) -> Any:
    counter = ctypes.CDLL(library)
    counter.memory_allocated.restype = counter.max_memory_allocated.restype = ctypes.c_long
    counter.install()
    return counter


def builder_of(given: dict[str, Any], settings: Settings, folder: str) -> Builder:
    if given["model"] not in TRANSFORMERS:
        return model_builder(settings, vocab_size=given["vocab"])
    import transformers

    config = transformers.AutoConfig.for_model(
        given["model"],
        num_hidden_layers=given["layers"],
        hidden_size=given["hidden"],
        intermediate_size=3 * given["hidden"],
        num_attention_heads=given["heads"],
        num_key_value_heads=2,
        head_dim=given["hidden"] // given["heads"],
        vocab_size=given["vocab"],
        tie_word_embeddings=given["model"] == "qwen3",
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return accel.models.from_transformers(folder, seq_len=given["seq_len"])


def measure(counter: Any, family: str, size: str, options: dict[str, Any]) -> tuple[int, int]:
    """The estimate, and this rank's peak over the steps."""
    given = {"model": family, "accumulation": 1, "precision": "fp32", "clip": 1.0}
    given |= SIZES.get(size, {}) | options
    request = resolve({name: value for name, value in given.items() if name != "vocab"})
    # An engine is freed over several collections, and one that lingered would be counted in `before`.
    while gc.collect():
        pass
    with tempfile.TemporaryDirectory() as folder:
        builder = builder_of(given, request.settings, folder)
        plan = make_plan(request, describe(), shape_of(builder))
        batch = batch_of(given, plan.batch)
        before = counter.memory_allocated()
        engine = build_engine(builder, plan)
    extra = {"use_cache": False} if family in TRANSFORMERS else {}
    for step in range(3):
        engine.train_step(engine.shard(batch), lambda model, part: model(**part, **extra)["loss"])
        if step == 0:
            counter.reset_peak_memory()
    return plan.memory.peak, counter.max_memory_allocated() - before


def batch_of(given: dict[str, Any], samples: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(given["vocab"], (samples, given["seq_len"]), generator=generator)
    if given["model"] != "bert":
        return {"input_ids": tokens, "labels": tokens}
    columns = torch.arange(given["seq_len"])
    labels, positions = tokens.masked_fill(columns % 7 != 0, -100), columns[::7].expand(samples, -1)
    return {"input_ids": tokens, "labels": labels, "masked_positions": positions}


def measure_all(library: str | None, runs: list[Run]) -> list[tuple[int, int] | str]:
    counter = counting_allocator(library) if library else accel.get_accelerator()
    results: list[tuple[int, int] | str] = []
    for run in runs:
        try:
            results.append(measure(counter, *run[1:]))
        except SettingsError as refusal:
            results.append(str(refusal))
    return results


def name_of(ranks: int, family: str, size: str, options: dict[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in options.items())
    return f"{ranks} | {family} | {size} | {' '.join(flags)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend")
    parser.add_argument("--only", default="", help="the runs whose line in the table holds this text")
    parser.add_argument("--held-out", type=int, metavar="SEED", help="draw ten runs from this seed")
    arguments = parser.parse_args()
    hw = accel.get_accelerator(arguments.backend)
    candidates = RUNS if arguments.held_out is None else held_out(arguments.held_out)
    chosen = [run for run in candidates if arguments.only in name_of(*run)]
    if not hw.capabilities.shared_device:
        chosen = [run for run in chosen if run[0] <= hw.device_count()]

    print("| ranks | family | size | flags | estimate, MB | measured, MB | error |\n" + "|---" * 7 + "|")
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        library = compile_allocator(Path(folder)) if hw.capabilities.host_memory else None
        for ranks in sorted({run[0] for run in chosen}):
            runs = [run for run in chosen if run[0] == ranks]
            by_rank = run_ranks(measure_all, ranks, library, runs, backend=hw.name, timeout=1800)
            for run, *results in zip(runs, *by_rank, strict=True):
                if isinstance(results[0], str):
                    print(f"| {name_of(*run)} | | | refused: {results[0]} |")
                    continue
                estimate, measured = max(results)
                errors.append(estimate / measured - 1)
                print(
                    f"| {name_of(*run)} | {estimate / 1e6:.1f} | {measured / 1e6:.1f} | {errors[-1]:+.1%} |"
                )
    worst = max(map(abs, errors), default=0)
    print(f"\n{len(errors)} runs on {hw.capabilities.hardware}; the largest error is {worst:.1%}.")
    return int(not errors or worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
