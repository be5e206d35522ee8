"""From a model that was written for one device to this rank's part of it."""

from accel.backends.base import Accelerator
from accel.parallel.blocks import find_blocks
from accel.parallel.calls import compile_calls
from accel.parallel.data_parallel import DataParallel
from accel.parallel.inferred import transformers_models
from accel.parallel.lockstep import Lockstep
from accel.parallel.masters import Masters
from accel.parallel.mesh import uses_fsdp
from accel.parallel.offload import offload_activations
from accel.parallel.placement import Placement
from accel.parallel.precision import Precision
from accel.parallel.recompute import Recomputation, recompute_blocks
from accel.parallel.replicate import ApexReplicas, OneCopy, Replicas
from accel.parallel.split_checks import BlockCheck
from accel.parallel.stages import Stage
from accel.parallel.state import ModelState
from accel.parallel.tensor import split_layers
from accel.parallel.tiles import tile_layers
from accel.plan.engines import APEX_DDP, DDP
from accel.plan.plan import Plan
from accel.plan.settings import Settings


def parallelize(
    placement: Placement, plan: Plan, precision: Precision, hw: Accelerator, lockstep: Lockstep
) -> tuple[Stage | None, DataParallel]:
    """Apply the steps in order, in place. Only the last one makes the weights real, and only this rank's."""
    state, mesh, settings = placement.state, placement.mesh, plan.settings
    if mesh.shape.is_split or uses_fsdp(plan):
        state.make_skeleton()

    stage = Stage(placement.stages, mesh.stage) if mesh.shape.pipeline > 1 else None

    is_ours = not (state.spec_is_untried or transformers_models(state.model))
    check = BlockCheck(state) if mesh.shape.tensor > 1 and not is_ours else None
    if mesh.shape.tensor > 1:
        split_layers(state, mesh["tensor"])

    wrap_blocks(state, settings, hw, Recomputation())

    data_parallel = (shard if uses_fsdp(plan) else replicate)(placement, settings, precision, hw, lockstep)

    if check:
        check.arm()
    return stage, data_parallel


def wrap_blocks(state: ModelState, settings: Settings, hw: Accelerator, recomputation: Recomputation) -> None:
    """Tile, compile, recompute and offload, from the inside out. Both engines take these steps."""
    model, blocks = state.model, find_blocks(state.model, state.spec)
    if settings.tile_linear > 1:
        tile_layers(model, state.parts.position_wise, settings.tile_linear, recomputation)
    if settings.compile:
        # Block by block, so that the blocks share one compilation.
        for module in blocks or [model]:
            compile_calls(module, recomputation.wrap)
    if settings.checkpoint_activations:
        recompute_blocks(model, blocks, recomputation)
    if settings.offload_activations and not hw.capabilities.host_memory:
        offload_activations(model, hw.capabilities.pinned_memory)


def shard(
    placement: Placement, settings: Settings, precision: Precision, hw: Accelerator, lockstep: Lockstep
) -> DataParallel:
    from accel.parallel.shard import Shards  # torch's FSDP is slow to import.

    may_skip = placement.state.may_skip_parameters(settings)
    return Shards(placement, precision, hw, lockstep, settings.offload != "none", may_skip)


def replicate(
    placement: Placement, settings: Settings, precision: Precision, hw: Accelerator, lockstep: Lockstep
) -> DataParallel:
    state, masters = placement.state, Masters(placement, precision, hw.device)
    if settings.engine == DDP.name:
        return Replicas(state, masters, settings, state.may_skip_parameters(settings))
    if settings.engine == APEX_DDP.name:
        return ApexReplicas(state, masters, settings)
    return OneCopy(state, masters)
