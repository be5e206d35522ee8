"""Batch = micro-batch × accumulation × data-parallel ranks, where the last micro-batches may be short."""

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.resolve import Precedence

_NAMES = ("accumulation", "micro_batch", "batch")
# With this many micro-batches per stage, a pipeline idles for under a fifth of a step.
_MICRO_BATCHES_PER_STAGE = 4


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def choose_batch(draft: Draft) -> None:
    ranks = draft.mesh.data_parallel
    sizes = {name: getattr(draft.settings, name) for name in _NAMES}
    overruled = _settle_conflict(draft, sizes) if all(sizes.values()) else ""
    accumulation, micro, batch = sizes.values()
    over = f" on each of {ranks} ranks" if ranks > 1 else ""
    if batch is None and micro and accumulation:
        return draft.choose(
            "batch",
            micro * accumulation * ranks,
            f"{micro} samples × {accumulation} micro-batches{over}{overruled}",
        )
    if batch is None:
        draft.reasons["batch"] = "the samples that each step is given"
        for name in ("micro_batch", "accumulation"):
            if sizes[name] is None:
                draft.reasons[name] = (
                    "follows from the samples"
                    if micro or accumulation
                    else "a rank's samples are one micro-batch"
                )
        return
    samples = ceil_div(batch, ranks)
    share = f"up to {samples} samples{over}" if batch % ranks else f"{samples} samples{over}"
    if micro is None and accumulation:
        draft.choose(
            "micro_batch",
            ceil_div(samples, accumulation),
            f"{share} ÷ accumulation {accumulation}{overruled}",
        )
    elif micro is None and draft.settings.pipeline > 1:
        parts = _MICRO_BATCHES_PER_STAGE * draft.settings.pipeline
        draft.choose(
            "micro_batch",
            ceil_div(samples, parts),
            f"{share} in up to {parts} parts, to keep the stages busy",
        )
    elif micro is None:
        draft.choose("micro_batch", samples, f"{share}, in one pass")
    elif micro > samples:
        draft.choose(
            "micro_batch", samples, f"in place of {draft.as_written('micro_batch')}: a step has {share}"
        )
    micro = draft.settings.micro_batch or samples
    if accumulation != ceil_div(samples, micro):
        instead = f", in place of {draft.as_written('accumulation')}" if accumulation else overruled
        draft.choose("accumulation", ceil_div(samples, micro), f"{share}, {micro} at a time{instead}")
    if batch < ranks:
        draft.notes.append(
            f"A batch of {batch} leaves {ranks - batch} of {ranks} ranks idle. Try --batch {ranks}."
        )
    if (passes := ceil_div(samples, micro)) < draft.settings.pipeline:
        draft.notes.append(
            f"{passes} micro-batches cannot fill {draft.settings.pipeline} stages, so empty "
            "ones are added. A larger --batch or a smaller --micro-batch wastes less."
        )


def _settle_conflict(draft: Draft, sizes: dict[str, int | None]) -> str:
    """Where all three disagree, unset the one of lowest precedence, and return what to say of it."""
    ranks, request = draft.mesh.data_parallel, draft.request
    accumulation, micro, batch = (size or 1 for size in sizes.values())
    samples = ceil_div(batch, ranks)
    weakest = min(_NAMES, key=request.precedence)
    if request.precedence("batch") == Precedence.DEFAULT:
        sizes["batch"] = None
        return ""
    if ceil_div(samples, micro) == accumulation:
        return ""
    if request.precedence(weakest) < max(map(request.precedence, _NAMES)):
        sizes[weakest] = None
        winner = max(reversed(_NAMES), key=request.precedence)
        return f"; {draft.as_written(winner)} won over {draft.as_written(weakest)}"
    written = {name: draft.as_written(name) for name in _NAMES}
    raise SettingsError(
        f"{written['batch']} does not match {written['micro_batch']} and {written['accumulation']}: "
        f"{micro} × {accumulation} × {ranks} {'rank' if ranks == 1 else 'ranks'} = "
        f"{micro * accumulation * ranks}, "
        f"not {batch}. Use --batch {batch} --micro-batch {min(micro, samples)} "
        f"--accumulation {ceil_div(samples, micro)}, or --batch {micro * accumulation * ranks}."
    )
