"""Counts the work that reaches a device. These are counts, and say nothing certain about time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from accel.backends.base import Accelerator
from accel.simulators.operators import tensors_in

# These give a result whose value or size the host needs at once.
_READS = (
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select"),
    *("bincount", "unique_consecutive", "unique_dim", "_unique2"),
)
_NO_LAUNCH = ("empty", "new_empty", "resize_", "set_", "record_stream", "is_pinned", "_unsafe_view")
# They read only as much of their first argument as they return.
_GATHERS = ("embedding", "index_select", "gather", "index")
# They write only as much of their first argument as they are given.
_SCATTERS = ("scatter_", "index_copy_", "index_add_", "index_put_")
_ONLY_WRITE = ("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_")
_IGNORE_INPUT = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


@dataclass
class Counts:
    matmul_flops: int = 0
    # What the operators read and write, as if there were no cache.
    bytes_moved: int = 0
    # One for each operator that computes or copies. A card's library may launch several for one.
    launches: int = 0
    # By operator: the calls that make the host wait until the device has emptied its queue.
    waits: Counter[str] = field(default_factory=Counter)

    @property
    def host_waits(self) -> int:
        return self.waits.total()


@contextmanager
def counting(hw: Accelerator) -> Iterator[Counts]:
    """Count what the code inside sends to the device, from this thread and its backward passes."""
    counts, module = Counts(), torch.get_device_module(hw.device_type)

    def counted(owner: Any) -> Any:
        original = owner.synchronize

        def synchronize(*args: Any, **kwargs: Any) -> Any:
            counts.waits["synchronize"] += 1
            return original(*args, **kwargs)

        owner.synchronize = synchronize
        return original

    originals = {owner: counted(owner) for owner in (module, module.Stream, module.Event)}
    try:
        with _Counter(counts, hw):
            yield counts
    finally:
        for owner, original in originals.items():
            owner.synchronize = original


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts, hw: Accelerator) -> None:
        super().__init__()
        self._counts, self._device_type = counts, hw.device_type
        self._can_upload_freely = hw.capabilities.pinned_memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not Tensor and hasattr(kind, "device_mesh") for kind in types):
            # A distributed tensor then runs its local operators, which come back here.
            return NotImplemented
        result = func(*args, **kwargs)
        name, schema = func.overloadpacket.__name__, func._schema
        inputs, outputs = self._on_device((args, kwargs)), self._on_device(result)
        if not (inputs or outputs):
            return result
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        if self._waits(name, named, result):
            self._counts.waits[name] += 1
        if func.is_view or name.startswith(_NO_LAUNCH) or name == "_local_scalar_dense":
            return result
        self._counts.launches += 1
        self._counts.bytes_moved += self._bytes(name, schema, named, result)
        self._counts.matmul_flops += _flops(func, name, named, args, kwargs, result)
        return result

    def _on_device(self, value: object) -> list[Tensor]:
        return [tensor for tensor in tensors_in(value) if tensor.device.type == self._device_type]

    def _waits(self, name: str, named: dict[str, Any], result: Any) -> bool:
        if name in ("copy_", "_to_copy"):
            source = named["src" if name == "copy_" else "self"]
            if not isinstance(source, Tensor) or source.is_cpu == result.is_cpu:
                return False
            # A blocking copy waits for the queue, in either direction.
            return not named.get("non_blocking") and (result.is_cpu or self._can_upload_freely)
        if name == "lift_fresh":
            # torch.tensor(values, device=...) has made a blocking copy.
            return self._can_upload_freely
        if name == "index" or (name.startswith("index_put") and named["values"].numel() > 1):
            return any(index.dtype is torch.bool for index in self._on_device(named["indices"]))
        return name in _READS or (name == "repeat_interleave" and named.get("output_size") is None)

    def _bytes(self, name: str, schema: Any, named: dict[str, Any], result: Any) -> int:
        def size(value: object) -> int:
            # A broadcast dimension is read once.
            return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in self._on_device(value))

        rest = list(named.values())[1:]
        if name in _GATHERS:
            return size(rest) + 2 * size(result)
        if name in _SCATTERS:
            return 2 * size(rest)
        written = {each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write}
        unread = {each.name for each in schema.arguments if each.is_out}
        unread |= {"self"} if name in (*_ONLY_WRITE, *_IGNORE_INPUT) else set()
        read = size([value for key, value in named.items() if key not in unread])
        return read + (size([named.get(key) for key in written]) if written else size(result))


def _flops(func: Any, name: str, named: dict[str, Any], args: Any, kwargs: Any, result: Any) -> int:
    if "attention" in name:
        return _attention_flops(name, named)
    if name in ("matmul", "linear"):
        return 2 * result.numel() * args[0].shape[-1]
    packet = torch.ops.aten.addmm if name == "addmm_" else func.overloadpacket
    formula = flop_registry.get(packet)
    return formula(*args, out_val=result, **{k: v for k, v in kwargs.items() if k != "out"}) if formula else 0


def _attention_flops(name: str, named: dict[str, Any]) -> int:
    """Two matmuls forward, and five back, since the kernels compute the scores again.

    Under a causal flag a kernel skips the keys ahead. Under a mask tensor it computes every score.
    """
    q, k = named["query"], named["key"]
    if named.get("actual_seq_qlen"):
        heads, ends = q.shape[1], [named["actual_seq_qlen"], named["actual_seq_kvlen"]]
    elif "_scaled_dot" not in name and (offsets := _offsets(named)):
        heads, ends = q.shape[-2], [each.tolist()[1:] for each in offsets]
    else:
        by_head = "_scaled_dot" in name or named.get("input_layout") == "BNSD"
        heads, axis = (q.shape[1], 2) if by_head else (q.shape[2], 1)
        ends = [[part.shape[axis] * (row + 1) for row in range(len(q))] for part in (q, k)]
    causal = named.get("is_causal") or named.get("custom_mask_type") or named.get("sparse_mode") in (2, 3)
    pairs = sum(
        queries * keys - (min(queries, keys) * (min(queries, keys) - 1) // 2 if causal else 0)
        for queries, keys in zip(*map(_lengths, ends), strict=True)
    )
    return 2 * heads * q.shape[-1] * pairs * (5 if "backward" in name or "grad" in name else 2)


def _offsets(named: dict[str, Any]) -> list[Tensor]:
    given = (named.get(name) for name in ("cum_seq_q", "cum_seq_k", "cu_seqlens_q", "cu_seqlens_k"))
    return [offsets for offsets in given if offsets is not None]


def _lengths(ends: Sequence[int]) -> list[int]:
    return [end - start for start, end in pairwise([0, *ends])]
