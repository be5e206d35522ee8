"""Prints the table of layouts in docs/planning.md. They are estimates: nothing is run.

python benchmarks/layouts.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from accel.backends.reporting import format_bytes
from accel.models.builder import model_builder
from accel.parallel.state import shape_of
from accel.plan.engines import ENGINES
from accel.plan.hardware import machine_for
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.plan.values import flag

BATCH = 1024
CASES = (
    ("GPT2_1B", "8xV100-32GB"),
    ("GPT2_4B", "8xAscend910A"),
    ("GPT3_6B", "8xV100-32GB"),
    ("GPT3_13B", "8xAscend910B"),
    ("GPT3_18B", "8xV100-32GB"),
    ("GPT3_18B", "8xA100-80GB"),
    ("GPT_NV_39B", "8xH200"),
    ("GPT_NV_76B", "64xAscend910B"),
    ("GPT_175B", "8xV100-32GB"),
    ("GPT_175B", "128xH100"),
    ("GPT_310B", "256xH200"),
    ("GPT_454B", "1024xA100-80GB"),
)
PLAIN = {"engine": None, "zero": 0, "offload": "none", "pipeline": 1, "tensor_parallel": 1}
PLAIN |= {"checkpoint_activations": False, "micro_batch": None}


def row(preset: str, hardware: str) -> str:
    request = resolve({"preset": preset, "batch": BATCH})
    plan = make_plan(
        request, machine_for(hardware), shape_of(model_builder(request.settings, vocab_size=None))
    )
    if plan.way_to_fit:
        return f"| {preset} | {hardware} | {plan.way_to_fit.partition(', with')[0]} | | | |"
    chosen = {name: getattr(plan, name) for name, plain in PLAIN.items() if getattr(plan, name) != plain}
    if plan.mesh.replicas > 1 and plan.mesh.shards > 1:
        chosen["shards"] = plan.shards
    if len(ENGINES[plan.engine].zero_stages) == 1:
        chosen.pop("zero", None)
    flags = " ".join(f"{flag(name)} {value}".removesuffix(" True") for name, value in chosen.items())
    sizes = (
        format_bytes(size) if size else "" for size in (plan.memory.peak, plan.memory.host, plan.memory.sent)
    )
    return f"| {preset} | {hardware} | `{flags}` | {' | '.join(sizes)} |"


if __name__ == "__main__":
    print(
        "| preset | hardware | layout | device peak | host, per node | sent per step |\n" + "|---" * 6 + "|"
    )
    for case in CASES:
        print(row(*case))
