"""From a model and settings to an engine."""

from importlib import import_module
from typing import Any

import torch

from accel.backends import get_accelerator
from accel.backends.base import Accelerator
from accel.engines import world
from accel.engines.base import Engine
from accel.engines.savers import apply_savers, find_blocks
from accel.engines.source import Source
from accel.errors import ModelError
from accel.plan.plan import Plan
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve

_ENGINES = {
    "single": "single:SingleEngine",
    "ddp": "ddp:DdpEngine",
    "apex-ddp": "apex_ddp:ApexDdpEngine",
    "fsdp": "fsdp:FsdpEngine",
    "deepspeed": "deepspeed:DeepSpeedEngine",
    "mesh": "mesh:MeshEngine",
}


def prepare(model: Any, **settings: Any) -> Engine:
    """Plan a run and put `model`, a module or a function that builds one, on this rank's device.

    The settings are those of `accel train`, with `_` for `-`.
    """
    request = resolve(settings, unused=("model", "data", "run"))
    hw = get_accelerator(request.settings.backend)
    world.join(hw)
    machine = world.machine(request.settings.backend)
    # Until the model's size is known, a job of several ranks may yet turn out to shard it.
    may_shard = world.size() > 1 and request.settings.engine not in ("single", "ddp", "apex-ddp")
    source = Source(model, request.settings.seed, hw, sharded=may_shard)
    return _start(source, make_plan(request, machine, source.shape), hw)


def build_engine(model: Any, plan: Plan) -> Engine:
    """The engine for a plan that is already made. It reports the gradient norm of every step."""
    hw = get_accelerator(plan.settings.backend)
    world.join(hw)
    engine = _start(Source(model, plan.settings.seed, hw), plan, hw)
    engine._updater.always_measure_norm = True
    return engine


def _start(source: Source, plan: Plan, hw: Accelerator) -> Engine:
    settings = plan.settings
    if not source.trainable:
        raise ModelError("The model has no parameter with requires_grad, so there is nothing to train.")
    if source.already_partitioned and (settings.engine, settings.zero) != ("deepspeed", 3):
        raise ModelError("This model was partitioned by zero.Init. Pass zero=3, or pass its builder instead.")
    name = "mesh" if plan.data_parallel < plan.world_size else settings.engine
    world.join(hw, even_alone=name != "single")
    if hw.capabilities.tf32:
        hw.set_tf32(settings.tf32)
    source.copy_from_first_rank()
    for table in source.model.modules() if name != "single" else ():
        # Few collectives take sparse gradients, and the update is dense in any case.
        if isinstance(table, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            table.sparse = False
    apply_savers(source.model, settings, hw)
    if settings.compile:
        # Block by block: the blocks share one compilation, and the engines' hooks stay outside it.
        for module in find_blocks(source.model) or [source.model]:
            module.forward = torch.compile(module.forward)
    module_name, _, class_name = _ENGINES[name].partition(":")
    return getattr(import_module(f"accel.engines.{module_name}"), class_name)(source, plan, hw)
