"""From a model and settings to an engine."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from accel.backends import get_accelerator
from accel.backends.base import Accelerator
from accel.engines import changes
from accel.engines.base import Engine
from accel.engines.optimizers import binding, rates
from accel.errors import ModelError, SettingsError
from accel.parallel import norms, torch_internals, world
from accel.parallel.calls import compile_forward
from accel.parallel.recompute import apply_savers, find_blocks
from accel.parallel.state import ModelState
from accel.plan.plan import Choice, Plan
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.precision import half_dtype

_ENGINES = {
    "single": "single:SingleEngine",
    "ddp": "ddp:DdpEngine",
    "apex-ddp": "apex_ddp:ApexDdpEngine",
    "fsdp": "fsdp:FsdpEngine",
    "deepspeed": "deepspeed:DeepSpeedEngine",
    "mesh": "mesh:MeshEngine",
}


def prepare(model: Any, *, scheduler: Any = None, **settings: Any) -> Engine:
    """Plan a run and put a model on this rank's device. `engine.plan` lists each choice and each change.

    Args:
        model: A module, or a function that builds one.
        scheduler: A learning-rate scheduler, a function that makes one from the optimizer, or a list.
            Each is saved, and stepped once for each update unless its step needs a value from the script.
        settings: Those of `accel train`, with `_` for `-`. `optimizer` is a rule's name, a torch optimizer
            over the model's parameters or a list of them, or a function that makes one from the parameters
            that it is given.
    """
    if settings.get("optimizer") is None and isinstance(getattr(scheduler, "optimizer", None), Optimizer):
        settings["optimizer"] = scheduler.optimizer
    request = resolve(settings, unused=("model", "data", "run"))
    hw = get_accelerator(request.settings.backend)
    before = changes.Process(torch.get_num_threads(), dist.is_initialized())
    world.join(hw)
    machine = world.machine(request.settings.backend)
    # Until the model's size is known, a job of several ranks may yet turn out to shard it.
    may_shard = world.size() > 1 and request.settings.engine not in ("single", "ddp", "apex-ddp")
    source = ModelState(model, request.settings.seed, hw, sharded=may_shard)
    plan = make_plan(request, machine, source.shape)
    if "tf32" in plan.choices and not request.asked("tf32"):
        left = Choice(None, "left as the script set it; pass tf32=False for exact fp32, or True for speed")
        plan = replace(plan, choices={**plan.choices, "tf32": left})
    return _start(source, plan, hw, scheduler, before, sets_tf32=request.asked("tf32"))


def build_engine(model: Any, plan: Plan) -> Engine:
    """The engine for a plan that is already made, in a process that accel owns.

    It reports the gradient norm of every step.
    """
    hw = get_accelerator(plan.settings.backend)
    before = changes.Process(torch.get_num_threads(), dist.is_initialized())
    world.join(hw)
    engine = _start(ModelState(model, plan.settings.seed, hw), plan, hw, None, before, sets_tf32=True)
    engine._updater.always_measure_norm = True
    return engine


def _start(
    source: ModelState, plan: Plan, hw: Accelerator, scheduler: Any, before: changes.Process, sets_tf32: bool
) -> Engine:
    settings, model = plan.settings, source.model
    name = "mesh" if plan.data_parallel < plan.world_size else settings.engine
    partitioned = name == "deepspeed" and bool(settings.zero)
    sharded = partitioned or name in ("fsdp", "mesh")
    _check_model(source, plan, name)
    notes = _check_optimizer(source, plan, hw, scheduler, sharded)
    world.join(hw, even_alone=name != "single")
    sets_tf32 = sets_tf32 and hw.capabilities.tf32
    if sets_tf32:
        hw.set_tf32(settings.tf32)
    half = half_dtype(settings.precision)
    # ZeRO has one dtype for all weights.
    mixes_dtypes = torch_internals.FSDP_MIXES_DTYPES if name == "fsdp" else bool(half) or not partitioned
    if mixes_dtypes and source.is_users:
        source.keep_frozen_halves(half)
    made = [*changes.of_process(before, plan, sets_tf32), *changes.of_model(source, plan, hw, name)]
    source.copy_from_first_rank()
    for table in changes.sparse_tables(model) if name != "single" else ():
        # Few collectives take sparse gradients, and the update is dense in any case.
        table.sparse = False
    made += apply_savers(model, settings, hw)
    if half and (partitioned or name == "fsdp" or settings.precision == "fp16-master"):
        norms.cast_norm_inputs(model.modules())
    elif half:
        norms.cast_norm_inputs(
            model.get_submodule(kept.rpartition(".")[0]) for kept in _weights(source.kept_halves)
        )
    if settings.compile:
        # Block by block: the blocks share one compilation, and the engines' hooks stay outside it.
        for module in find_blocks(model) or [model]:
            compile_forward(module)
    module_name, _, class_name = _ENGINES[name].partition(":")
    engine = getattr(import_module(f"accel.engines.{module_name}"), class_name)(source, plan, hw, scheduler)
    made += changes.of_optimizer(engine._updater, sharded)
    notes += [*engine._updater.notes, *changes.caveats(source, plan, name)]
    engine.plan = replace(plan, changes=tuple(made), notes=(*plan.notes, *notes))
    return engine


def _weights(names: set[str]) -> list[str]:
    return [name for name in sorted(names) if name.rpartition(".")[2] == "weight"]


def _check_model(source: ModelState, plan: Plan, engine: str) -> None:
    if not source.shapes:
        raise ModelError("The model has no parameter, so there is nothing to train.")
    if not source.trainable and engine not in ("single", "ddp", "fsdp"):
        raise ModelError(
            "The model has no parameter with requires_grad, so there is nothing to train. To shard a frozen "
            'model, such as a teacher, use engine="fsdp".'
        )
    if source.already_partitioned and (plan.settings.engine, plan.settings.zero) != ("deepspeed", 3):
        raise ModelError("This model was partitioned by zero.Init. Pass zero=3, or pass its builder instead.")


def _check_optimizer(
    source: ModelState, plan: Plan, hw: Accelerator, scheduler: Any, sharded: bool
) -> list[str]:
    """Refuse what cannot work while the script's objects are still untouched. Returns notes for the plan."""
    optimizers, notes = binding.scripts_own(plan.settings.optimizer), []
    for one in rates.schedulers_in(scheduler):
        if not rates.is_factory(one):
            rates.check_scheduler(one, optimizers)
            if plan.rate_was_given:
                raise SettingsError(
                    f"lr would replace the rates from which the {type(one).__name__} has started. Set the "
                    "learning rate in the optimizer, and leave lr out here and in any DeepSpeed config."
                )
    binding.check_disjoint(optimizers, source.name_of)
    for optimizer in optimizers:
        binding.check_can_step(optimizer)
        binding.check_members(optimizer, source.name_of)
        if sharded:
            names = {id(tensor): source.name_of(tensor) for tensor in binding.members(optimizer)}
            shapes = {key: source.shapes[name] for key, name in names.items() if name}
            notes += binding.check_can_shard(optimizer, shapes, hw.device)
    return notes
