"""What the engines use of a recent torch, for releases back to 2.7.1."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import nn
from torch.utils import checkpoint as checkpointing

from accel.errors import ModelError

_RELEASE = Version(torch.__version__).release[:2]
FSDP_MIXES_DTYPES = _RELEASE >= (2, 8)


def checkpoint(function: Any, *args: Any, **options: Any) -> Any:
    """torch's, whose `early_stop` was a context before 2.9."""
    context: Any = nullcontext()
    if "early_stop" in options and _RELEASE < (2, 9):
        context = checkpointing.set_checkpoint_early_stop(options.pop("early_stop"))
    with context:
        return checkpointing.checkpoint(function, *args, **options)


def fully_shard(module: nn.Module, mesh: Any, **policies: Any) -> Any:
    """torch's, with shards that stay where they are, and gradients averaged by a sum and a division.

    Not every collective library has a mean.
    """
    from torch.distributed import fsdp  # Slow to import.

    unit: Any = fsdp.fully_shard(module, mesh=mesh, **policies)
    group = unit._get_fsdp_state()._fsdp_param_group if _RELEASE < (2, 10) else None
    if _RELEASE >= (2, 8):
        unit.set_force_sum_reduction_for_comms(True)
    elif group:
        _require_one_dtype({weight.sharded_param.dtype for weight in group.fsdp_params})
        group.reduce_scatter_reduce_op = dist.ReduceOp.SUM
        unit.set_all_reduce_hook(lambda gradients: gradients.div_(mesh.size()))
    if group:
        # The first forward pass would move uneven shards to new memory, which the optimizer would not see.
        group.lazy_init()
    return unit


def _require_one_dtype(dtypes: set[torch.dtype]) -> None:
    if len(dtypes) > 1:
        raise ModelError(
            f"fsdp over parameters of several dtypes ({', '.join(sorted(map(str, dtypes)))}) needs "
            f"torch 2.8 or later, and this is {torch.__version__}. Upgrade torch, call model.float(), "
            "or use --engine ddp."
        )


def parallelize_module(module: nn.Module, mesh: Any, styles: Any, **options: Any) -> None:
    """torch's, which unfreezes what it splits in 2.10 and earlier."""
    from torch.distributed.tensor import _redistribute, parallel  # Slow to import.

    if _RELEASE < (2, 11):
        # The cache hands one embedding table the mask buffer of another that had the same shape.
        vars(_redistribute)["_gen_transform_infos"] = _redistribute._gen_transform_infos_non_cached
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    parallel.parallelize_module(module, mesh, styles, **options)
    for name in frozen:
        module.get_parameter(name).requires_grad_(False)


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
