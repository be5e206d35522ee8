"""The rest of the job. No other rank exists, and each is taken to send what this one does.

The vendor's own process group still runs, with its buffers. Nothing travels below it.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from importlib import import_module
from itertools import cycle
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from accel.simulators.operators import base_name, find_operator, registered, tensors_in
from accel.simulators.shapes_only import values
from accel.simulators.shapes_only.observer import Observer
from accel.simulators.shapes_only.wrapping import wrap
from accel.simulators.stub import Stub
from accel.simulators.vendor_driver import VendorDriver

# The kind of each of torch's operators. Those with two sides take their outputs first.
_KINDS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), "all-reduce"),
    **dict.fromkeys(
        ("allgather_", "_allgather_base_", "allgather_coalesced_", "allgather_into_tensor_coalesced_"),
        "all-gather",
    ),
    **dict.fromkeys(
        ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), "reduce-scatter"
    ),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), "all-to-all"),
    **dict.fromkeys(("gather_", "gather_into_tensor_"), "gather"),
    **dict.fromkeys(("recv_", "recv_any_source_"), "receive"),
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "scatter_": "scatter",
    "send": "send",
}
_SUM = 0
_last_sent: dict[tuple[torch.dtype, torch.Size], Tensor] = {}


class _NoTransport:
    """Takes the place of `Collectives` below the vendor's process group."""

    context = nullcontext

    def join(self, handle: int, *others: int) -> None:
        ctypes.c_int64.from_address(handle).value = 1

    def split(self, comm: int, color: int, key: int, handle: int) -> None:
        self.join(handle)

    def write_size(self, comm: int, address: int) -> None:
        ctypes.c_int.from_address(address).value = 1

    def write_rank(self, comm: int, address: int) -> None:
        ctypes.c_int.from_address(address).value = 0

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


def _leave_gloo_alone() -> None:
    """It waits for nobody. The process group above it has the true size."""
    gloo: Any = dist.ProcessGroupGloo
    connect = gloo.__init__

    def start(backend: Any, store: Any, rank: int, size: int, *args: Any, **kwargs: Any) -> None:
        connect(backend, dist.HashStore(), 0, 1, *args, **kwargs)

    gloo.__init__ = start


def _meet_nobody(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    given = {name: texts[0] for name, texts in parse_qs(urlparse(url).query).items()}
    rank, size = (int(given.get(name, -1)) for name in ("rank", "world_size"))
    yield dist.HashStore(), max(rank, 0), size if size > 0 else int(os.environ["WORLD_SIZE"])


def _collective(qualified: str, observer: Observer) -> Callable[..., Any]:
    kind, schema = _KINDS[base_name(qualified)], find_operator(qualified)._schema
    names = [argument.name for argument in schema.arguments]
    sides = names.index("process_group")

    def run(vendors: Callable[..., Any], *args: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[sides])  # type: ignore[attr-defined]
        outputs, inputs = tensors_in(args[0]), tensors_in(args[sides - 1])
        device = (inputs or outputs)[0].device
        if device.type != "cpu":
            size = max(sum(tensor.nbytes for tensor in side) for side in (inputs, outputs))
            observer.communicated(kind, size, group.size(), [*outputs, *inputs])
        if device.type == "cpu" or group._get_backend(device).name() == "gloo":
            done: torch.futures.Future[Any] = torch.futures.Future()
            done.set_result(outputs)
            work = _create_work_from_future(done).boxed()
            result = (args[0], work) if len(schema.returns) > 1 else work
        else:
            result = vendors(*args)
        sums = "reduce_op" in names and args[names.index("reduce_op")].op() == _SUM
        _answer(kind, outputs, inputs, group.size() if sums else 1)
        return result

    return run


def _answer(kind: str, outputs: list[Tensor], inputs: list[Tensor], factor: int) -> None:
    """Give the outputs the values that equal ranks would."""
    if kind == "send":
        for tensor in inputs:
            if not values.is_float(tensor.dtype) and values.is_small(tensor) and values.grade_of([tensor]):
                _last_sent[tensor.dtype, tensor.shape] = values.on_the_host(tensor).clone()
    if kind in ("send", "broadcast") or not outputs:
        return
    if kind == "receive":
        # A pipeline's stages swap the shapes of what they will pass, which are alike both ways.
        echo = _last_sent.get((outputs[0].dtype, outputs[0].shape))
        inputs = [] if echo is None else [echo]
    grade = values.grade_of(inputs)
    elements = max(sum(tensor.numel() for tensor in side) for side in (inputs, outputs))
    most = values.MOST_FLOATS if values.is_float(outputs[0].dtype) else values.MOST_INTEGERS
    # Pickled objects travel as bytes, and are no use in part.
    most *= 32 if outputs[0].dtype is torch.uint8 else 1
    if grade == values.BLANK or elements > most or not inputs:
        for tensor in outputs:
            values.lose(tensor, values.stand_in(tensor.dtype))
        return
    # A gather repeats its inputs, and a scatter takes the first rank's part.
    for source, target in zip(cycle(inputs), outputs):
        _repeat(source, target, factor)
        whole = values.fills_storage(target)
        values.set_grade(target, grade if whole else min(grade, values.grade_of([target])))


def _repeat(source: Tensor, target: Tensor, factor: int) -> None:
    # The quick way, since accel's engines gather a few numbers from every rank for each block.
    if factor == 1 and source.nbytes == target.nbytes and source.is_contiguous() and target.is_contiguous():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    elif source.numel():
        own, count = values.on_the_host(source).flatten(), target.numel()
        own = own.repeat(-(-count // len(own)))[:count].view(target.shape)
        values.on_the_host(target).copy_(own if factor == 1 else own * factor)


def install(driver: VendorDriver, stub: Stub, observer: Observer) -> None:
    stub.connect(_NoTransport())
    # In a larger group than this, torch waits for an id from several ranks.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(2**30)
    _leave_gloo_alone()
    handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, _meet_nobody))
    for key in ("CPU", driver.key):
        for qualified in registered(key):
            if qualified.startswith("c10d::") and base_name(qualified) in _KINDS:
                wrap(driver, qualified, _collective(qualified, observer), key)
