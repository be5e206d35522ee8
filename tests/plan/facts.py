"""Machines and models as plain data, so that the planner is tested without either."""

from dataclasses import replace

import pytest

from accel.backends.capabilities import Capabilities, Library
from accel.errors import SettingsError
from accel.plan.hardware import machine_for
from accel.plan.machine import Machine
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.plan.shape import Architecture, ModelShape, Parts, Section

DEEPSPEED_ON_CPU = Library("0.20", lacks={"fp16": "DeepSpeed refuses fp16 on this CPU"})
NO_DEEPSPEED = Library(problem="DeepSpeed is not installed")


def cpu(ranks=1, deepspeed=DEEPSPEED_ON_CPU, memory=16 * 10**9):
    capabilities = Capabilities(
        "Some CPU", optimizer_kernels=("torch-fused",), host_memory=True, shared_device=True, compile=True
    )
    return Machine("cpu", "the only one", capabilities, memory, memory, ranks, ranks, deepspeed=deepspeed)


def cards(name, **changes):
    """A profile, as if it were the machine at hand."""
    return replace(machine_for(name), profile=None, **changes)


def gpt(hidden=64, layers=4, heads=4, seq_len=32, vocab=256, **changes):
    block, embedding = 12 * hidden**2 + 13 * hidden, (vocab + seq_len) * hidden
    architecture = Architecture(
        family="gpt2",
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        mlp=4 * hidden,
        vocab=vocab,
        seq_len=seq_len,
        gated_mlp=False,
        dropout=0.0,
        vocabulary_head=True,
        tied=True,
        block_kernel=True,
        block_parameters=block,
        embedding_parameters=embedding,
        head_parameters=2 * hidden,
    )
    architecture = replace(architecture, **changes)
    kv_heads, mlp, table = architecture.kv_heads, architecture.mlp, vocab * hidden
    parts = Parts(
        blocks=(Section(block, block - 6 * hidden),) * layers,
        first_stage=Section(seq_len * hidden),
        last_stage=Section(2 * hidden),
        tied=Section(table, table),
        tensor_divides=(
            (kv_heads, f"{kv_heads} heads" if kv_heads == heads else f"{kv_heads} key and value heads"),
            (mlp, f"MLP width of {mlp}"),
        ),
    )
    total = layers * block + embedding + 2 * hidden
    largest = hidden * max(vocab, 4 * hidden)
    return ModelShape(total, total, largest, architecture, parts=parts, static_graph=True)


def users(shape):
    """The same model with a spec of the user's, which says how to split it and nothing of its activations."""
    return replace(shape, architecture=None, static_graph=False)


SMALL = gpt()


def plan(machine=None, shape=SMALL, defaults=None, **given):
    return make_plan(resolve(given, defaults), machine or cpu(), shape)


def refusal(*args, **given):
    with pytest.raises(SettingsError) as caught:
        plan(*args, **given)
    return str(caught.value)


def settings_in(flags):
    """ "--zero 1 --checkpoint-activations" as keywords."""
    found = {}
    for option in flags.split("--")[1:]:
        name, _, value = option.strip(" ,.").partition(" ")
        found[name.replace("-", "_")] = int(value) if value.isdigit() else value or True
    return found


def said(made):
    return "\n".join(made.notes)
