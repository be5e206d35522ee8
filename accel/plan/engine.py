"""Choosing the engine, the ZeRO stage and what is offloaded."""

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.precision import dtype_of
from accel.plan.shape import Parts

_LEAST_STAGE = {"none": 0, "optimizer": 1, "parameters": 3, "all": 3}
_SHARDED = (
    "nothing",
    "optimizer state",
    "optimizer state and gradients",
    "optimizer state, gradients and weights",
)


def choose_engine(draft: Draft) -> None:
    if draft.settings.engine in ("single", "model-parallel") and draft.data_parallel > 1:
        raise SettingsError(
            f"{draft.wish('engine')} trains one copy of the model, and {draft.machine.world_size} ranks make "
            f"{draft.data_parallel}. Use --engine ddp, or --nproc {draft.model_ranks}."
        )
    if draft.model_ranks > 1:
        _under_mesh(draft)
    else:
        _match_stage_to_offload(draft)
        if draft.settings.engine == "auto":
            _choose_automatically(draft)
        elif draft.settings.engine == "apex-ddp" and (problem := why_not(draft, "apex-ddp")):
            draft.choose("engine", "ddp", f"in place of apex-ddp, with the same buckets and delay: {problem}")
        elif draft.settings.engine == "model-parallel":
            draft.choose("engine", "single", "in place of model-parallel: the model is not split")
        _fit_sharding_to_engine(draft)
    _choose_shards(draft)
    if problem := why_not(draft, draft.settings.engine):
        raise SettingsError(
            f"The {draft.settings.engine} engine cannot run here: {problem}. {_way_out(draft)}"
        )
    if draft.settings.offload != "none" and draft.capabilities.host_memory:
        draft.notes.append("Offload saves nothing here: the device's memory is the host's.")


def why_not(draft: Draft, engine: str) -> str | None:
    """Why an engine cannot run on this machine in the chosen precision, or None if it can."""
    machine, dtype = draft.machine, dtype_of(draft.settings.precision)
    problem = draft.capabilities.unsupported_engines.get(engine)
    if not problem and engine == "ddp" and draft.model_ranks > 1:
        problem = why_not(draft, "fsdp")
    if not problem and engine == "deepspeed":
        problem = machine.deepspeed.why_not("engine") or machine.deepspeed.why_not(dtype)
    if not problem and engine == "apex-ddp":
        problem = machine.apex.why_not("apex-ddp")
    if not problem and engine in ("fsdp", "deepspeed") and dtype not in draft.capabilities.collective_dtypes:
        problem = f"it sends {dtype} weights, which {draft.capabilities.collective_backend} cannot"
    return problem.rstrip(".") if problem else None


def _way_out(draft: Draft) -> str:
    others = [engine for engine in ("ddp", "fsdp") if not why_not(draft, engine)]
    if not others and draft.data_parallel > 1:
        return f"Use --nproc {draft.model_ranks}."
    lacks_dtype = (
        draft.settings.engine == "deepspeed"
        and dtype_of(draft.settings.precision) in draft.machine.deepspeed.lacks
    )
    return "Use --engine auto" + (", or --precision auto." if lacks_dtype else ".")


def _plain_engine(draft: Draft) -> tuple[str, str]:
    if draft.data_parallel > 1:
        return "ddp", f"{draft.data_parallel} copies of the model each take a share of the rows"
    if draft.model_ranks > 1:
        return "model-parallel", f"{draft.model_ranks} ranks hold one copy of the model between them"
    return "single", "one process"


def _under_mesh(draft: Draft) -> None:
    """A split model runs on torch's own parallelism, so every kind of sharding becomes fsdp."""
    settings = draft.settings
    asked = {"zero": settings.zero, "offload": settings.offload != "none", "shards": settings.shards}
    wishes = " and ".join(draft.wish(name) for name, value in asked.items() if value)
    shards = settings.zero or settings.engine == "fsdp" or (settings.shards and settings.engine == "auto")
    if settings.offload != "none" or (shards and draft.data_parallel > 1):
        engine, reason = "fsdp", f"it runs {wishes} on a split model"
    else:
        engine, reason = _plain_engine(draft)
    if settings.engine not in ("auto", engine):
        reason = f"in place of {settings.engine}: {reason}"
    if settings.engine != engine:
        draft.choose("engine", engine, reason)
    stage = 3 if engine == "fsdp" else 0
    fact = "one copy of the model leaves nothing to shard" if engine == "model-parallel" else ""
    fact = fact or f"{engine} shards {_SHARDED[stage]}"
    if settings.zero is None:
        draft.choose("zero", stage, fact)
    elif settings.zero != stage:
        draft.choose("zero", stage, f"in place of {draft.wish('zero')}: {fact}, and the run is the same")
    if settings.offload not in ("none", "all"):
        draft.choose(
            "offload", "all", f"in place of {draft.wish('offload')}: fsdp offloads everything or nothing"
        )


def _choose_shards(draft: Draft) -> None:
    settings, ranks = draft.settings, draft.data_parallel
    if settings.shards is None:
        return
    if ranks % settings.shards:
        nearest = max(size for size in range(1, min(ranks, settings.shards) + 1) if ranks % size == 0)
        raise SettingsError(
            f"{draft.wish('shards')} does not divide the {ranks} data-parallel ranks. Use --shards {nearest}."
        )
    if settings.engine != "fsdp" and (settings.shards > 1 or settings.zero):
        raise SettingsError(
            f"{draft.wish('shards')} cannot run on {settings.engine}: only fsdp has replicas of a sharded "
            "model. Use --engine fsdp, or drop --shards."
        )


def _match_stage_to_offload(draft: Draft) -> None:
    settings, request = draft.settings, draft.request
    least = _LEAST_STAGE[settings.offload]
    if settings.zero is None or settings.zero >= least:
        return
    if draft.insisted("offload") and draft.insisted("zero"):
        raise SettingsError(
            f"{draft.wish('offload')} needs ZeRO stage {least}{' or more' * (least < 3)}, not "
            f"{draft.wish('zero')}. Use --zero {least}, "
            f"or --offload {'optimizer' if settings.zero else 'none'}."
        )
    if request.precedence("offload") > request.precedence("zero"):
        draft.choose("zero", least, f"{draft.wish('offload')} needs it, and won over {draft.wish('zero')}")
    else:
        kept = "optimizer" if settings.zero and settings.offload == "all" else "none"
        draft.choose(
            "offload", kept, f"{draft.wish('offload')} needs ZeRO stage {least}, not {settings.zero}"
        )


def _choose_automatically(draft: Draft) -> None:
    settings = draft.settings
    wishes = [draft.wish("zero")] * (settings.zero is not None) + [draft.wish("offload")] * (
        settings.offload != "none"
    )
    if settings.shards:
        return draft.choose("engine", "fsdp", f"it runs {draft.wish('shards')}")
    if not wishes:
        return draft.choose("engine", *_plain_engine(draft))
    problem = why_not(draft, "deepspeed")
    if not problem:
        return draft.choose("engine", "deepspeed", f"it runs {' and '.join(wishes)}")
    worth_sharding = settings.offload != "none" or (settings.zero and draft.data_parallel > 1)
    if worth_sharding and not why_not(draft, "fsdp"):
        engine, reason = "fsdp", "it shards as ZeRO does"
    else:
        engine, reason = _plain_engine(draft)
    draft.choose("engine", engine, f"{reason}; in place of deepspeed, which cannot run this: {problem}")


def _fit_sharding_to_engine(draft: Draft) -> None:
    settings = draft.settings
    engine = settings.engine
    if engine == "deepspeed":
        if settings.zero is None and settings.offload == "none":
            draft.choose("zero", 0, "no stage was asked for")
        elif settings.zero is None:
            draft.choose(
                "zero", max(2, _LEAST_STAGE[settings.offload]), f"the usual stage for {draft.wish('offload')}"
            )
        return
    stage = 3 if engine == "fsdp" else 0
    offload = "all" if engine == "fsdp" and settings.offload != "none" else "none"
    facts = {
        "zero": (stage, f"{engine} shards {_SHARDED[stage]}"),
        "offload": (
            offload,
            f"{engine} offloads {'everything or nothing' if engine == 'fsdp' else 'nothing'}",
        ),
    }
    for name, (value, fact) in facts.items():
        wanted = getattr(settings, name)
        if wanted is None:
            draft.choose(name, value, fact)
        # Offloading everything includes whichever part was asked for.
        elif (
            value not in (wanted, "all") and draft.insisted(name) and draft.request.settings.engine != "auto"
        ):
            raise SettingsError(
                f"{draft.wish(name)} cannot run on {draft.wish('engine')}: {fact}. "
                f"Use --engine deepspeed, or --{name} {value}."
            )
        elif wanted != value:
            draft.choose(name, value, f"in place of {draft.wish(name)}: {fact}, and the run is the same")


def choose_buckets(draft: Draft) -> None:
    settings = draft.settings
    engine = settings.engine
    if engine == "single" or (
        draft.shape
        and (draft.shape.static_graph or (draft.shape.parts == Parts() and draft.shape.architecture))
    ):
        why = "one process reduces nothing" if engine == "single" else "accel's models use every parameter"
        draft.no_effect(why, "find_unused_parameters")
    if engine not in ("ddp", "apex-ddp") or draft.model_ranks > 1:
        why = "a split model always does so" if draft.model_ranks > 1 else f"the engine is {engine}, not ddp"
        draft.no_effect(why, "delay_allreduce")
    if engine in ("single", "fsdp") or draft.model_ranks > 1 or (engine == "deepspeed" and not settings.zero):
        return draft.no_effect(f"{engine} takes no bucket size here", "bucket_mb", "message_size")
    if settings.message_size and draft.request.asked("bucket_mb"):
        raise SettingsError(
            f"{draft.wish('bucket_mb')} and {draft.wish('message_size')} both size the buckets. Keep one."
        )
    if settings.message_size:
        draft.choose(
            "bucket_mb", settings.message_size * 4 / 2**20, f"{draft.wish('message_size')}, in fp32 gradients"
        )
    elif settings.engine == "apex-ddp":
        elements = max(1, int(settings.bucket_mb * 2**20 / 4))
        draft.choose("message_size", elements, f"{settings.bucket_mb:g} MiB of fp32 gradients")
    if settings.delay_allreduce and engine == "apex-ddp":
        draft.no_effect("the reduction is delayed, and not in buckets", "bucket_mb", "message_size")
