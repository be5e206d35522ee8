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
    ranks = draft.data_parallel
    sizes = {name: getattr(draft.settings, name) for name in _NAMES}
    yielded = _settle_conflict(draft, sizes) if all(sizes.values()) else ""
    accumulation, micro, batch = sizes.values()
    over = f" on each of {ranks} ranks" if ranks > 1 else ""
    if batch is None and micro and accumulation:
        return draft.choose(
            "batch",
            micro * accumulation * ranks,
            f"{micro} rows × {accumulation} micro-batches{over}{yielded}",
        )
    if batch is None:
        draft.reasons["batch"] = "the rows that each step is given"
        for name in ("micro_batch", "accumulation"):
            if sizes[name] is None:
                draft.reasons[name] = (
                    "follows from the rows" if micro or accumulation else "a rank's rows are one micro-batch"
                )
        return
    rows = ceil_div(batch, ranks)
    share = f"{'up to ' * bool(batch % ranks)}{rows} rows{over}"
    if micro is None and accumulation:
        draft.choose(
            "micro_batch", ceil_div(rows, accumulation), f"{share} ÷ accumulation {accumulation}{yielded}"
        )
    elif micro is None and draft.settings.pipeline > 1:
        parts = _MICRO_BATCHES_PER_STAGE * draft.settings.pipeline
        draft.choose(
            "micro_batch", ceil_div(rows, parts), f"{share} in up to {parts} parts, to keep the stages busy"
        )
    elif micro is None:
        draft.choose("micro_batch", rows, f"{share}, in one pass")
    elif micro > rows:
        draft.choose("micro_batch", rows, f"in place of {draft.wish('micro_batch')}: a step has {share}")
    micro = draft.settings.micro_batch or rows
    if accumulation != ceil_div(rows, micro):
        instead = f", in place of {draft.wish('accumulation')}" if accumulation else yielded
        draft.choose("accumulation", ceil_div(rows, micro), f"{share}, {micro} at a time{instead}")
    if batch < ranks:
        draft.notes.append(
            f"A batch of {batch} leaves {ranks - batch} of {ranks} ranks without rows. Try --batch {ranks}."
        )
    if ceil_div(rows, micro) < draft.settings.pipeline:
        draft.notes.append(
            f"{ceil_div(rows, micro)} micro-batches cannot fill {draft.settings.pipeline} stages, so empty "
            "ones are added. A larger --batch or a smaller --micro-batch wastes less."
        )


def _settle_conflict(draft: Draft, sizes: dict[str, int | None]) -> str:
    """Where all three disagree, unset the one of lowest precedence, and return what to say of it."""
    ranks, request = draft.data_parallel, draft.request
    accumulation, micro, batch = (size or 1 for size in sizes.values())
    rows = ceil_div(batch, ranks)
    weakest = min(_NAMES, key=request.precedence)
    if request.precedence("batch") == Precedence.DEFAULT:
        sizes["batch"] = None
        return ""
    if ceil_div(rows, micro) == accumulation:
        return ""
    if request.precedence(weakest) < max(map(request.precedence, _NAMES)):
        sizes[weakest] = None
        winner = max(reversed(_NAMES), key=request.precedence)
        return f"; {draft.wish(winner)} won over {draft.wish(weakest)}"
    raise SettingsError(
        f"{draft.wish('batch')} does not match {draft.wish('micro_batch')} and {draft.wish('accumulation')}: "
        f"{micro} × {accumulation} × {ranks} rank{'s' * (ranks > 1)} = {micro * accumulation * ranks}, "
        f"not {batch}. Use --batch {batch} --micro-batch {min(micro, rows)} "
        f"--accumulation {ceil_div(rows, micro)}, or --batch {micro * accumulation * ranks}."
    )
