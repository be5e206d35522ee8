"""The registry of accel's own model families."""

from importlib import import_module

from accel.errors import ModelError, suggest
from accel.models.family import Family

# Each family's name, and the module that describes it in its `FAMILY`.
FAMILIES = {
    "gpt2": "accel.models.gpt2",
    "neox": "accel.models.neox",
    "internlm": "accel.models.internlm",
    "bert": "accel.models.bert",
}
# What --model calls Transformers' own classes, and what their checkpoints have for a family.
TRANSFORMERS = "transformers"


def all_families() -> dict[str, Family]:
    return {name: import_module(module).FAMILY for name, module in FAMILIES.items()}


def family_name(name: str) -> str:
    """The registry's spelling of a name or an alias, given in any case."""
    spelt = str(name).strip().lower()
    for known, family in all_families().items():
        if spelt in (known, *family.aliases):
            return known
    if spelt == TRANSFORMERS:
        raise ModelError(
            "Transformers' classes start from a saved model. Name it with `accel train --from`, or with "
            "accel.models.from_transformers in a script."
        )
    raise ModelError(f"Unknown model {name!r}.{suggest(spelt, FAMILIES)} Use one of {', '.join(FAMILIES)}.")


def family_of(name: str) -> Family:
    return all_families()[family_name(name)]


def tasks_of(name: str) -> tuple[str, ...]:
    """What a --model can learn. The first is its default."""
    return ("lm",) if name == TRANSFORMERS else family_of(name).tasks
