"""Matches a checkpoint's names to a model's, where one of the two was inside a wrapper."""

from collections.abc import Collection

# What torch.compile, activation checkpointing and FSDP put into a name, at any depth.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def match_names(saved: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Map each saved name to the model's name for it, or to itself if the two models do not match."""
    if set(saved) != set(wanted):
        ours, theirs = _unwrapped(wanted), _unwrapped(saved)
        # Any other wrapper puts the same prefix on all names.
        for saved_names, wanted_names in (
            *((inner, ours) for inner in _inside_prefixes(theirs)),
            *((theirs, inner) for inner in _inside_prefixes(ours)),
        ):
            if saved_names.keys() == wanted_names.keys() and len(saved_names) == len(saved):
                return {name: wanted_names[parts] for parts, name in saved_names.items()}
    return {name: name for name in saved}


def _unwrapped(names: Collection[str]) -> dict[tuple[str, ...], str]:
    return {tuple(part for part in name.split(".") if part not in _WRAPPERS): name for name in names}


def _inside_prefixes(names: dict[tuple[str, ...], str]) -> list[dict[tuple[str, ...], str]]:
    """The names as they are, and without each further part that they all begin with."""
    if len({parts[0] for parts in names}) != 1 or min(map(len, names)) == 1:
        return [names]
    return [names, *_inside_prefixes({parts[1:]: name for parts, name in names.items()})]
