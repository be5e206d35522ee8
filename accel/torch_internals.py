"""The private parts of torch that training uses, and what differs between its releases back to 2.7.1.

tests/engines/test_internals.py looks each name up, so that a release which drops one fails there by name.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor, nn
from torch.nn.modules import batchnorm
from torch.utils import _pytree
from torch.utils import checkpoint as checkpointing

from accel.errors import ModelError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule

_RELEASE = Version(torch.__version__).release[:2]
FSDP_MIXES_DTYPES = _RELEASE >= (2, 8)
# Whether FSDP copes with a parameter that only some ranks use, inside a unit that all of them call.
FSDP_REDUCES_UNUSED = _RELEASE >= (2, 13)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

BatchNorm = batchnorm._BatchNorm
NormWithStatistics = batchnorm._NormBase
tree_any_only, tree_leaves, tree_map_only = _pytree.tree_any_only, _pytree.tree_leaves, _pytree.tree_map_only
plain_tensor_functions = torch._C.DisableTorchFunctionSubclass


def surround_call(module: nn.Module, surround: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace what `module(...)` runs, its hooks and `forward`, in the place where `Module.compile` does."""
    vars(module)["_call_impl"] = surround(module._call_impl)
    if module._compiled_call_impl is not None:
        module._compiled_call_impl = surround(module._compiled_call_impl)


def has_hooks(module: nn.Module) -> bool:
    own, everywhere = vars(module), vars(nn.modules.module)
    return any(own[hooks] or everywhere["_global" + hooks] for hooks in _HOOKS)


def drop_own_hooks(module: nn.Module) -> None:
    for hooks in _HOOKS:
        vars(module)[hooks].clear()


def current_backward_pass() -> int:
    """Its number, or -1 outside any."""
    return torch._C._current_graph_task_id()


def node_number(node: Any) -> int:
    """Autograd numbers its nodes in the order of their making."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def operators_are_watched() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer needs to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def is_inside_transform(tensor: Tensor) -> bool:
    """Whether it is a wrapper of `vmap` or `grad`, without memory of its own."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def job_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def destroy_process_groups() -> None:
    """torch 2.7 waits for gloo's threads while it holds the GIL, which they need to free a tensor.

    A backend's own handle lets go of the GIL as it dies, so those are made to outlive their groups.
    """
    groups = dist.distributed_c10d._world.pg_map if _RELEASE < (2, 8) else {}
    backends = [group._get_backend(device) for group in groups for device in group._device_types]
    dist.destroy_process_group()
    del backends


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


@contextmanager
def without_gradient_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """Inside, the hooks that run after a gradient has been accumulated do not."""
    tables = [table for parameter in parameters if (table := parameter._post_accumulate_grad_hooks)]
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def checkpoint(function: Any, *args: Any, **options: Any) -> Any:
    """torch's, whose `early_stop` was a context before 2.9."""
    context: Any = nullcontext()
    if "early_stop" in options and _RELEASE < (2, 9):
        context = checkpointing.set_checkpoint_early_stop(options.pop("early_stop"))
    with context:
        return checkpointing.checkpoint(function, *args, **options)


def fully_shard(module: nn.Module, mesh: "DeviceMesh", **policies: Any) -> "FSDPModule":
    """torch's, with gradients averaged by a sum and a division. Not every collective library has a mean."""
    from torch.distributed import fsdp  # Slow to import.

    if _RELEASE >= (2, 8):
        unit: Any = fsdp.fully_shard(module, mesh=mesh, **policies)
        unit.set_force_sum_reduction_for_comms(True)
        return unit
    with _allowing_uneven_split_layers():
        unit = fsdp.fully_shard(module, mesh=mesh, **policies)
    if group := _parameter_group(unit):
        _require_one_dtype({weight.sharded_param.dtype for weight in group.fsdp_params})
        _mend_reductions()
    return unit


@cache
def _mend_reductions() -> None:
    """torch 2.7 takes a mean unless it has factors to divide by, and its replicas need a device's events."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    own_factors: Any = _fsdp_collectives._get_gradient_divide_factors
    own_reduce: Any = _fsdp_collectives.foreach_reduce

    def factors(shards: dist.ProcessGroup, replicas: dist.ProcessGroup | None, *args: Any) -> Any:
        before, after = own_factors(shards, replicas, *args)
        return (before, after) if before else (1, shards.size() * (replicas.size() if replicas else 1))

    def reduce(*args: Any) -> Any:
        *others, kept_until_event, event, partial_sum = own_reduce(*args)
        return *others, None if event is None else kept_until_event, event, partial_sum

    vars(_fsdp_collectives)["_get_gradient_divide_factors"] = factors
    vars(_fsdp_param_group)["foreach_reduce"] = reduce


@contextmanager
def _allowing_uneven_split_layers() -> Iterator[None]:
    """torch 2.7 refuses to shard a split layer unevenly, since its `full_tensor` could not join the shards.

    FSDP itself can, checkpoints do not use `full_tensor`, and that method still refuses by itself.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_param
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

    made: list[Any] = []

    class Undivided(DTensorSpec):
        num_shards_map = (1,)  # type: ignore[assignment]

    def make(*args: Any, **kwargs: Any) -> DTensorSpec:
        made.append(Undivided(*args, **kwargs))
        return made[-1]

    vars(_fsdp_param)["DTensorSpec"] = make
    try:
        yield
    finally:
        vars(_fsdp_param)["DTensorSpec"] = DTensorSpec
        for spec in made:
            spec.__class__ = DTensorSpec


def _parameter_group(unit: "FSDPModule") -> Any:
    """FSDP's own record of a unit's parameters. None if it has none."""
    return unit._get_fsdp_state()._fsdp_param_group


def adopt_shards(unit: "FSDPModule") -> None:
    """Have a unit take up the shards that its modules now hold. It may move them, but never again."""
    if group := _parameter_group(unit):
        for weight in group.fsdp_params:
            weight.reset_sharded_param()
        if _RELEASE < (2, 10):
            # The first forward pass would move uneven shards to new memory, unseen by the optimizer.
            group.lazy_init()


def choose_gradient_dtype(unit: "FSDPModule") -> None:
    """A unit that had nothing to train at its first forward pass has not chosen one."""
    if group := _parameter_group(unit):
        group._init_mp_dtypes()


def drop_partial_gradients(unit: "FSDPModule") -> None:
    """Forget gradients that have been reduced over the shards, and still wait for the replicas."""
    if group := _parameter_group(unit):
        group._partial_reduce_output = None


def set_reshard_after_forward(unit: "FSDPModule", enabled: bool) -> None:
    if _RELEASE >= (2, 8):
        unit.set_reshard_after_forward(enabled, recurse=False)
    elif group := _parameter_group(unit):
        group.post_forward_mesh_info = group.mesh_info if enabled else None


def _require_one_dtype(dtypes: set[torch.dtype]) -> None:
    if len(dtypes) > 1:
        raise ModelError(
            f"fsdp over parameters of several dtypes ({', '.join(sorted(map(str, dtypes)))}) needs "
            f"torch 2.8 or later, and this is {torch.__version__}. Upgrade torch, call model.float(), "
            "or use --engine ddp."
        )


def parallelize_module(module: nn.Module, mesh: "DeviceMesh", styles: Any, **options: Any) -> None:
    """torch's, which unfreezes what it splits in 2.10 and earlier."""
    from torch.distributed.tensor import parallel  # Slow to import.

    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    parallel.parallelize_module(module, mesh, styles, **options)
    for name in frozen:
        module.get_parameter(name).requires_grad_(False)


def pipeline_stage(
    around_backward: Callable[[], AbstractContextManager[None]], *args: Any, **kwargs: Any
) -> Any:
    """torch's PipelineStage, which runs each backward pass inside a new `around_backward()`."""
    from torch.distributed.pipelining import PipelineStage  # Slow to import.

    class Stage(PipelineStage):
        def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
            with around_backward():
                super().backward_one_chunk(*args, **kwargs)

    return Stage(*args, **kwargs)


def pipeline_schedule(stage: Any, count: int, loss_fn: Any | None) -> Any:
    """1F1B, or forward passes alone without a `loss_fn`. Returns a function that runs one step."""
    from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe, schedules  # Slow to import.

    if _RELEASE < (2, 8):
        vars(schedules)["_batch_p2p"] = _batch_of_transfers
    schedule = (Schedule1F1B if loss_fn else ScheduleGPipe)(stage, count, loss_fn=loss_fn, scale_grads=False)
    # Before 2.10 the last stage always keeps its outputs, which here are single numbers.
    options: dict[str, Any] = {"return_outputs": False} if _RELEASE >= (2, 10) else {}
    return lambda *args, target: schedule.step(*args, target=target, **options)


def _batch_of_transfers(operations: list[dist.P2POp], desc: str | None = None) -> Any:
    """torch 2.7 waits only for a batch's last transfer, but gloo runs each by itself."""
    if not operations:
        return None
    transfers = dist.batch_isend_irecv(operations)
    return SimpleNamespace(wait=lambda: [transfer.wait() for transfer in transfers])
