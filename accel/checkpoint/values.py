"""Any `state_dict()` as JSON and tensors, with no pickle.

JSON's own values stand as they are. Any other becomes {"$": its kind, "value": ...}.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from accel.errors import CheckpointError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def encode(value: object, key: str, store: Callable[[str, Tensor], None]) -> Any:
    """`key` says where `value` is. Each tensor goes to `store` under a key that begins with it."""

    def inner(item: object, label: object) -> Any:
        return encode(item, f"{key}[{label!r}]", store)

    if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and not value.is_meta:
        store(key, value.detach().to_dense())
        return _tagged("tensor", key)
    if isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biuf":
        store(key, torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy()))
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return _tagged("numpy", key, dtype=value.dtype.str, shape=shape)
    if isinstance(value, float) and not math.isfinite(value):
        return _tagged("float", str(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return _tagged("bytes", value.hex())
    if isinstance(value, (torch.dtype, torch.device)):
        return _tagged(type(value).__name__, str(value).removeprefix("torch."))
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        items = [inner(item, number) for number, item in enumerate(value)]
        if isinstance(value, deque):
            return _tagged("deque", items, maxlen=value.maxlen)
        kinds = [name for name, kind in _SEQUENCES.items() if isinstance(value, kind)]
        return _tagged(kinds[0], items) if kinds else items
    if type(value) is dict and all(type(name) is str and name != "$" for name in value):
        return {name: inner(item, name) for name, item in value.items()}
    if isinstance(value, Mapping):
        pairs = [[inner(name, ("key", name)), inner(item, name)] for name, item in value.items()]
        kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        # A module's state_dict carries the versions of its layers.
        return _tagged(kind, pairs, metadata=inner(getattr(value, "_metadata", None), ("metadata",)))
    raise CheckpointError(
        f"{key} cannot be saved: it is a {type(value).__name__}, and checkpoints are never pickled. Have "
        "state_dict() return whole tensors, arrays, numbers and text, in lists, tuples and dicts."
    )


def decode(stored: Any, read: Callable[[str], Tensor]) -> Any:
    """The value that `encode` was given, with its tensors on the host."""
    if isinstance(stored, list):
        return [decode(item, read) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "$" not in stored:
        return {name: decode(item, read) for name, item in stored.items()}
    kind, value = stored["$"], decode(stored["value"], read)
    if kind == "numpy" and (dtype := numpy.dtype(stored["dtype"])).kind in "biuf":
        array = numpy.frombuffer(read(value).numpy().tobytes(), dtype).copy()
        return array[0] if stored["shape"] is None else array.reshape(stored["shape"])
    if kind == "dtype" and isinstance(getattr(torch, value, None), torch.dtype):
        return getattr(torch, value)
    if kind == "deque":
        return deque(value, stored["maxlen"])
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(value))
        if kind == "ordered" and stored["metadata"] is not None:
            mapping._metadata = decode(stored["metadata"], read)
        return mapping
    makers = {**_SEQUENCES, "tensor": read, "float": float, "bytes": bytes.fromhex, "device": torch.device}
    if kind not in makers:
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {kind!r}. Upgrade accel.")
    return makers[kind](value)


def _tagged(kind: str, value: object, **details: object) -> dict[str, Any]:
    return {"$": kind, "value": value, **details}
