"""Choosing the engine, the ZeRO stage, what is offloaded and the number of shards."""

from accel.errors import SettingsError
from accel.plan.choose.precision import dtype_of
from accel.plan.draft import Draft
from accel.plan.engines import (
    DDP,
    DEEPSPEED,
    ENGINES,
    FSDP,
    LEAST_STAGE,
    MODEL_PARALLEL,
    SINGLE,
    EngineKind,
    runs_on_fsdp,
)

_SHARDED_AT_STAGE = (
    "nothing",
    "optimizer state",
    "optimizer state and gradients",
    "optimizer state, gradients and weights",
)


def choose_engine(draft: Draft) -> None:
    mesh, asked = draft.mesh, ENGINES.get(draft.settings.engine)
    if asked and not asked.data_parallel and mesh.data_parallel > 1:
        raise SettingsError(
            f"{draft.as_written('engine')} trains one copy of the model, and {draft.machine.world_size} "
            f"ranks make {mesh.data_parallel}. Use --engine {DDP.name}, or --nproc {mesh.model_parallel}."
        )
    if not mesh.is_split:
        _match_stage_to_offload(draft)
    engine, reason = _for_split_model(draft, asked) if mesh.is_split else _for_whole_model(draft, asked)
    if engine is not asked:
        draft.choose("engine", engine.name, f"in place of {asked.name}: {reason}" if asked else reason)
    # Released scripts split a model under any ZeRO stage and engine, so those adapt and are not refused.
    _fit_sharding_to_engine(draft, may_refuse=asked is not None and not mesh.is_split)
    _choose_shards(draft)
    if problem := why_not(draft, engine, mesh.is_split):
        raise SettingsError(f"The {engine.name} engine cannot run here: {problem}. {_way_out(draft)}")
    if draft.settings.offload != "none" and draft.capabilities.host_memory:
        draft.notes.append("Offload saves nothing here: the device's memory is the host's.")


def why_not(draft: Draft, engine: EngineKind, is_split: bool = False) -> str | None:
    """Why an engine cannot run on this machine in the chosen precision, or None if it can."""
    capabilities, dtype = draft.capabilities, dtype_of(draft.settings.precision)
    problem = capabilities.unsupported_engines.get(engine.name)
    if not problem and runs_on_fsdp(engine, is_split):
        problem = capabilities.unsupported_engines.get(FSDP.name)
    if not problem and engine.library:
        library = draft.machine.library(engine.library)
        problem = library.why_not(engine.name) or library.why_not(dtype)
    if not problem and engine.partitions and dtype not in capabilities.collective_dtypes:
        problem = f"it sends {dtype} weights, which {capabilities.collective_backend} cannot"
    return problem.rstrip(".") if problem else None


def _way_out(draft: Draft) -> str:
    mesh, library = draft.mesh, draft.engine.library
    if mesh.data_parallel > 1 and all(why_not(draft, engine, mesh.is_split) for engine in (DDP, FSDP)):
        return f"Use --nproc {mesh.model_parallel}."
    if draft.engine is FSDP and (mesh.is_split or draft.request.asked("shards")):
        return f"Use --engine {DDP.name} --zero 0 --offload none --shards 1."
    if library and dtype_of(draft.settings.precision) in draft.machine.library(library).lacks:
        return "Use --engine auto, or --precision auto."
    return "Use --engine auto."


def _unsharded(draft: Draft) -> tuple[EngineKind, str]:
    mesh = draft.mesh
    if mesh.data_parallel > 1:
        return DDP, f"{mesh.data_parallel} replicas of the model each take a share of the batch"
    if mesh.is_split:
        return MODEL_PARALLEL, f"{mesh.model_parallel} ranks hold one copy of the model between them"
    return SINGLE, "one process"


def _sharding_asked_for(draft: Draft) -> str:
    settings = draft.settings
    present = {
        "zero": settings.zero is not None,
        "offload": settings.offload != "none",
        "shards": settings.shards is not None,
    }
    return " and ".join(draft.as_written(name) for name, is_present in present.items() if is_present)


def _for_split_model(draft: Draft, asked: EngineKind | None) -> tuple[EngineKind, str]:
    settings = draft.settings
    wants_shards = asked is FSDP or settings.zero or (settings.shards and asked is None)
    if settings.offload != "none" or (wants_shards and draft.mesh.data_parallel > 1):
        return FSDP, f"it is what runs {_sharding_asked_for(draft)} on a split model"
    return _unsharded(draft)


def _for_whole_model(draft: Draft, asked: EngineKind | None) -> tuple[EngineKind, str]:
    settings = draft.settings
    if asked and not asked.whole_models:
        return SINGLE, "the model is not split"
    if asked and asked.fallback and (problem := why_not(draft, asked)):
        return asked.fallback, f"{problem}; the buckets and the delay are the same"
    if asked:
        return asked, ""
    sharding = _sharding_asked_for(draft)
    if not sharding:
        return _unsharded(draft)
    if settings.shards:
        return FSDP, f"it runs {sharding}"
    problem = why_not(draft, DEEPSPEED)
    if not problem:
        return DEEPSPEED, f"it runs {sharding}"
    worth_sharding = settings.offload != "none" or (settings.zero and draft.mesh.data_parallel > 1)
    if worth_sharding and not why_not(draft, FSDP):
        engine, reason = FSDP, "it shards as ZeRO does"
    else:
        engine, reason = _unsharded(draft)
    return engine, f"{reason}; in place of {DEEPSPEED.name}, which cannot run this: {problem}"


def _match_stage_to_offload(draft: Draft) -> None:
    settings, request = draft.settings, draft.request
    least = LEAST_STAGE[settings.offload]
    if settings.zero is None or settings.zero >= least:
        return
    offload, zero = draft.as_written("offload"), draft.as_written("zero")
    if draft.is_binding("offload") and draft.is_binding("zero"):
        stages = str(least) if least == 3 else f"{least} or more"
        raise SettingsError(
            f"{offload} needs ZeRO stage {stages}, not {zero}. "
            f"Use --zero {least}, or --offload {'optimizer' if settings.zero else 'none'}."
        )
    if request.precedence("offload") > request.precedence("zero"):
        draft.choose("zero", least, f"{offload} needs it, and won over {zero}")
    else:
        kept = "optimizer" if settings.zero and settings.offload == "all" else "none"
        draft.choose("offload", kept, f"{offload} needs ZeRO stage {least}, not {settings.zero}")


def _fit_sharding_to_engine(draft: Draft, may_refuse: bool) -> None:
    settings, engine = draft.settings, draft.engine

    def substitute(name: str, value: object, fact: str, refusable: bool) -> None:
        if refusable and draft.is_binding(name):
            raise SettingsError(
                f"{draft.as_written(name)} cannot run on {draft.as_written('engine')}: {fact}. "
                f"Use --engine {DEEPSPEED.name}, or --{name} {value}."
            )
        draft.choose(name, value, f"in place of {draft.as_written(name)}: {fact}, and the run is the same")

    stage = engine.zero_stages[0]
    fact = f"{engine.name} shards {_SHARDED_AT_STAGE[stage]}"
    if settings.zero is not None:
        if settings.zero not in engine.zero_stages:
            substitute("zero", stage, fact, may_refuse)
    elif len(engine.zero_stages) == 1:
        draft.choose("zero", stage, fact)
    elif settings.offload == "none":
        draft.choose("zero", stage, "no stage was asked for")
    else:
        usual = max(2, LEAST_STAGE[settings.offload])
        draft.choose("zero", usual, f"the usual stage for {draft.as_written('offload')}")

    if settings.offload in engine.offloads:
        return
    if "all" in engine.offloads:
        # Offloading everything includes whichever part was asked for.
        substitute("offload", "all", f"{engine.name} offloads everything or nothing", refusable=False)
    else:
        substitute("offload", "none", f"{engine.name} offloads nothing", may_refuse)


def _choose_shards(draft: Draft) -> None:
    shards, ranks, engine = draft.settings.shards, draft.mesh.data_parallel, draft.engine
    if shards and ranks % shards and (engine.takes_shards or draft.is_binding("shards")):
        nearest = max(size for size in range(1, min(ranks, shards) + 1) if ranks % size == 0)
        raise SettingsError(
            f"{draft.as_written('shards')} does not divide the number of data-parallel ranks, which is "
            f"{ranks}. Use --shards {nearest}."
        )
    if engine.takes_shards:
        if shards is None:
            draft.choose("shards", ranks, "one copy is sharded over all the data-parallel ranks")
        return
    fact = f"only {FSDP.name} keeps replicas of a sharded model"
    if shards and shards > 1 and draft.is_binding("shards"):
        raise SettingsError(
            f"{draft.as_written('shards')} cannot run on {engine.name}: {fact}. "
            f"Use --engine {FSDP.name}, or --shards 1."
        )
    draft.no_effect(fact, "shards")
    draft.choose("shards", 1, fact)
