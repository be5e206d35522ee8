"""The "hccl" backend: gloo, over the host memory behind device tensors."""

import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.simulators.npu.stand_in.tensors import host_view, on_device
from accel.simulators.operators import on_host
from accel.simulators.rules import broken, left_on_host

# Waiting for these at once would deadlock two ranks that both send first.
_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}
# The card takes any shapes of the right sizes for these, where gloo wants parts that are stacked.
_FLAT = {"_allgather_base_", "_reduce_scatter_base_"}


def _create_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _host_group(group: dist.ProcessGroup) -> Any:
    """A group that sends host tensors through the connections that `group` keeps for the device."""
    backend = group._get_backend(torch.device("npu"))
    twin = dist.ProcessGroup(group.rank(), group.size())  # type: ignore[call-overload, arg-type, call-arg]
    twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return twin.boxed()


def _down(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_down(item, name) for item in value]
    if not isinstance(value, Tensor):
        return value
    if not on_device(value):
        raise left_on_host(f"the collective {name}", value)
    if value.dtype is torch.float64:
        raise broken("float64", f"hccl cannot {name} float64. Send float32.")
    if not torch.ops.aten.is_non_overlapping_and_dense(value):
        raise broken("collective", f"hccl cannot {name} a tensor with gaps. Send tensor.contiguous().")
    return host_view(value)


def _flatten(value: Any) -> list[Tensor]:
    return [tensor for item in value for tensor in _flatten(item)] if isinstance(value, list) else [value]


def _kernel(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    group_at = [argument.name for argument in operator._schema.arguments].index("process_group")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with on_host():
            host_args = [_down(arg, name.strip("_")) for arg in args]
            if name in _FLAT:
                host_args[:2] = [tensor.view(-1) for tensor in host_args[:2]]
            host_args[group_at] = _host_group(dist.ProcessGroup.unbox(args[group_at]))
            result = operator(*host_args, **kwargs)
        if name in _POINT_TO_POINT:
            return result
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        # gloo's own future would hand host tensors to DDP and its hooks.
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(_flatten(args[0]))
        work = torch._C._distributed_c10d._create_work_from_future(done).boxed()  # type: ignore[attr-defined]
        return (args[0], work) if isinstance(result, tuple) else work

    return kernel


def register_collectives(library: torch.library.Library) -> None:
    dist.Backend.register_backend("hccl", _create_backend, devices=["npu"])
    with warnings.catch_warnings():
        # torch warns that its kernels, which would hand device tensors to gloo, are replaced.
        warnings.simplefilter("ignore")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, _, name = qualified.partition("::")
            if namespace == "c10d":
                library.impl(name, _kernel(name), "PrivateUse1")
