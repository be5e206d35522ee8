"""From a model and settings to an engine."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from typing_extensions import Unpack

from accel.backends import get_accelerator
from accel.backends.base import Accelerator
from accel.engines import changes
from accel.engines.base import Engine
from accel.engines.optimizers import binding, rates
from accel.engines.optimizers.rates import Schedulers
from accel.engines.torch_engine import TorchEngine
from accel.errors import ModelError, SettingsError
from accel.fusion import fuse
from accel.ops.dispatch import check_kernels
from accel.parallel import world
from accel.parallel.mesh import holds_parts, uses_fsdp
from accel.parallel.precision import Precision
from accel.parallel.spec import ModelSpec
from accel.parallel.state import Model, ModelState
from accel.plan.engines import DEEPSPEED, ENGINES, SINGLE
from accel.plan.keywords import PrepareSettings
from accel.plan.plan import Choice, Plan
from accel.plan.planner import make_plan
from accel.plan.resolve import resolve
from accel.plan.settings import Settings
from accel.plan.spelling import names_keywords, plan_in_keywords


@names_keywords()
def prepare(
    model: Model,
    *,
    scheduler: Schedulers = None,
    spec: ModelSpec | None = None,
    **settings: Unpack[PrepareSettings],
) -> Engine:
    """Plan a run and put a model on this rank's device. `engine.plan` lists each choice and each change.

    Args:
        model: A module, a function that builds one, or one of the builders of `accel.models`. With a
            function or a builder, no rank of a sharded layout ever holds all the weights.
        scheduler: A learning-rate scheduler, a function that makes one from the optimizer, or a list.
            Each is saved, and stepped once for each update unless its step needs a value from the script.
        spec: How a model of your own may be cut into stages and split. accel's own models and Transformers'
            need none, and no model needs one for data parallelism.
        settings: Those of `accel train`, with `_` for `-`. `optimizer` is a name such as "adamw", a torch
            optimizer over the model's parameters or a list of them, or a function that makes one from the
            parameters that it is given.

    Raises:
        AccelError: If the settings cannot work for this model on this hardware. The message has the fix.

    Example:
        ```python
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
        engine = accel.prepare(model, optimizer=optimizer, clip=1.0, micro_batch=4)
        for batch in engine.loader(data_loader):
            loss = engine.train_step(batch, lambda model, batch: model(**batch).loss)
        ```
    """
    scheduled = getattr(scheduler, "optimizer", None)
    if settings.get("optimizer") is None and isinstance(scheduled, Optimizer):
        settings["optimizer"] = scheduled
    request = resolve(settings, unused=("model", "data", "run"))
    hw = get_accelerator(request.settings.backend)
    before = changes.Process(torch.get_num_threads(), dist.is_initialized())
    world.join(hw)
    machine = world.machine(request.settings.backend)
    # Until the model's size is known, a job of several ranks may yet turn out to shard it.
    may_shard = world.size() > 1 and not _keeps_whole_weights(request.settings)
    state = ModelState(model, request.settings.seed, hw, may_shard, spec)
    plan = make_plan(request, machine, state.shape)
    if "tf32" in plan.choices and not request.asked("tf32"):
        left = Choice(None, "left as the script set it; pass tf32=False for exact fp32, or True for speed")
        plan = replace(plan, choices={**plan.choices, "tf32": left})
    engine = _start(state, plan, hw, scheduler, before, sets_tf32=request.asked("tf32"))
    engine.plan = plan_in_keywords(engine.plan)
    return engine


def _keeps_whole_weights(asked: Settings) -> bool:
    is_split = max(asked.pipeline, asked.tensor_parallel) > 1
    return asked.engine in ENGINES and not ENGINES[asked.engine].partitions and not is_split


def build_engine(model: Model, plan: Plan) -> Engine:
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
    state: ModelState,
    plan: Plan,
    hw: Accelerator,
    scheduler: Schedulers,
    before: changes.Process,
    sets_tf32: bool,
) -> Engine:
    settings, precision, sharded = plan.settings, Precision.of(plan), holds_parts(plan)
    _check_model(state, plan, hw)
    notes = _check_optimizer(state, plan, hw, scheduler, sharded)
    world.join(hw, even_alone=settings.engine != SINGLE.name)
    sets_tf32 = sets_tf32 and hw.capabilities.tf32
    if sets_tf32:
        hw.set_tf32(settings.tf32)
    if precision.mixes_dtypes:
        state.keep_frozen_halves(precision.half)
    made = [*changes.of_process(before, plan, sets_tf32), *changes.of_model(state, plan, hw)]
    if settings.fuse:
        made += fuse(state.model, hw, kernels=settings.kernels, pipelined=settings.pipeline > 1)
        made += changes.tune_allocator(state, plan, hw)
    notes += changes.caveats(state, plan)
    state.copy_from_first_rank()
    for table in changes.sparse_tables(state.model) if settings.engine != SINGLE.name else ():
        # Few collectives take sparse gradients, and the update is dense in any case.
        table.sparse = False
    engine = _engine_class(plan)(state, plan, hw, scheduler)
    made += changes.of_optimizer(engine._updater, sharded)
    if settings.kernels and not hw.capabilities.host_memory and (settings.fuse or plan.shape.architecture):
        dropped = check_kernels(hw, [torch.float32, *([precision.half] if precision.half else [])])
        notes += [
            f"The {name} kernel failed its check and is not used: {why}." for name, why in dropped.items()
        ]
    engine.plan = replace(plan, changes=tuple(made), notes=(*plan.notes, *notes, *engine._updater.notes))
    return engine


def _engine_class(plan: Plan) -> type[Engine]:
    if plan.settings.engine != DEEPSPEED.name:
        return TorchEngine
    from accel.engines.deepspeed.engine import DeepSpeedEngine

    return DeepSpeedEngine


def _check_model(state: ModelState, plan: Plan, hw: Accelerator) -> None:
    settings = plan.settings
    if not state.shapes:
        raise ModelError("The model has no parameter, so there is nothing to train.")
    if not state.trainable and ENGINES[settings.engine].library:
        raise ModelError(
            "The model has no parameter with requires_grad, so there is nothing to train. To shard a frozen "
            'model, such as a teacher, use engine="fsdp".'
        )
    if state.already_partitioned and (settings.engine, settings.zero) != (DEEPSPEED.name, 3):
        raise ModelError("This model was partitioned by zero.Init. Pass zero=3, or pass its builder instead.")
    scalars = [name for name, shape in state.shapes.items() if not shape]
    if scalars and uses_fsdp(plan) and settings.offload != "none" and not hw.capabilities.host_memory:
        raise ModelError(f"fsdp cannot offload the scalar {scalars[0]}. Give it shape [1], or use --zero 3.")


def _check_optimizer(
    state: ModelState, plan: Plan, hw: Accelerator, scheduler: Schedulers, sharded: bool
) -> list[str]:
    """Refuse what cannot work while the script's objects are still untouched. Returns notes for the plan."""
    optimizers, notes = binding.scripts_own(plan.settings.optimizer), []
    for one in rates.schedulers_in(scheduler):
        if not rates.is_factory(one):
            rates.check_scheduler(one, optimizers)
            if plan.lr_was_given:
                raise SettingsError(
                    f"lr would replace the rates from which the {type(one).__name__} has started. Set the "
                    "learning rate in the optimizer, and leave lr out here and in any DeepSpeed config."
                )
    binding.check_disjoint(optimizers, state.name_of)
    for optimizer in optimizers:
        binding.check_can_step(optimizer)
        binding.check_members(optimizer, state.name_of)
        if sharded:
            names = {id(tensor): state.name_of(tensor) for tensor in binding.members(optimizer)}
            shapes = {key: state.shapes[name] for key, name in names.items() if name}
            notes += binding.check_can_shard(optimizer, shapes, hw.device)
    return notes
