"""What each memory saver saves, and what it costs, in one forward and backward pass.

    python -m benchmarks.memory_savers [--backend cuda] [--precision fp16]

The default backend is sim-npu, whose memory figures are exact counts of live tensors.
Its times are those of a CPU, so they show recomputation but not the cost of a real transfer.
"""

import argparse
import statistics
import time

import torch

import accel
from accel.models import build_model
from accel.parallel.parallelize import wrap_blocks
from accel.parallel.recompute import Recomputation
from accel.parallel.state import ModelState
from accel.plan.settings import Settings

SAVERS: dict[str, dict] = {
    "none": {},
    "--checkpoint-activations": {"checkpoint_activations": True},
    "--offload-activations": {"offload_activations": True},
    "--tile-linear 4": {"tile_linear": 4},
    "all three": {"checkpoint_activations": True, "offload_activations": True, "tile_linear": 4},
}


def measure(
    hw: accel.Accelerator, args: argparse.Namespace, savers: dict
) -> tuple[int, int, float, torch.Tensor]:
    """Bytes beyond weights and gradients, after the forward pass and at the peak; seconds; the gradient."""
    model = build_model(
        args.model, layers=args.layers, hidden=args.hidden, seq_len=args.seq_len, vocab_size=256
    )
    wrap_blocks(ModelState(model.to(hw.device)), Settings(**savers), hw, Recomputation())
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(256, (args.batch, args.seq_len), generator=generator).to(hw.device)
    seconds = []
    for _ in range(args.repeats + 1):
        model.zero_grad(set_to_none=False)
        hw.reset_peak_memory()
        resting, start = hw.memory_allocated(), time.perf_counter()
        with hw.autocast(args.precision):
            loss = model(ids, labels=ids.roll(-1, 1))["loss"]
        held = hw.memory_allocated() - resting
        loss.backward()
        del loss
        hw.synchronize()
        seconds.append(time.perf_counter() - start)
    peak = hw.max_memory_allocated() - resting
    gradient = torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])
    return held, peak, statistics.median(seconds[1:]), gradient


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    defaults = {"backend": "sim-npu", "precision": "fp32", "model": "gpt2"}
    for name, default in {
        **defaults,
        "layers": 8,
        "hidden": 128,
        "seq-len": 128,
        "batch": 8,
        "repeats": 3,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()
    hw = accel.get_accelerator(args.backend)
    if hw.capabilities.host_memory:
        parser.error(f"{hw.name} counts no tensors and has nowhere to offload them. Use --backend sim-npu.")

    print(f"{hw.capabilities.hardware}: {vars(args)}\n")
    print("| saver | held after forward | peak | time | largest gradient change |\n|---|---|---|---|---|")
    results = {name: measure(hw, args, savers) for name, savers in SAVERS.items()}
    *_, plain_seconds, plain = results["none"]
    for name, (held, peak, seconds, gradient) in results.items():
        change = (gradient - plain).abs().max() / plain.abs().max()
        memory = f"{held / 1e6:.1f} MB | {peak / 1e6:.1f} MB"
        print(f"| {name} | {memory} | {seconds / plain_seconds:.2f}× | {change:.0e} |")


if __name__ == "__main__":
    main()
