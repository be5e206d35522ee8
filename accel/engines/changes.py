"""The plan's sentences on what `prepare` changes, and on where a result cannot be one device's."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.backends.base import Accelerator
from accel.engines.optimizers.rates import steps_by_itself
from accel.engines.optimizers.updater import Updater
from accel.parallel.batch_norm import batch_norms
from accel.parallel.inferred import transformers_models
from accel.parallel.mesh import uses_fsdp
from accel.parallel.precision import Precision
from accel.parallel.state import ModelState
from accel.plan.engines import DDP, ENGINES, SINGLE
from accel.plan.plan import Plan


@dataclass(frozen=True)
class Process:
    threads: int
    has_process_group: bool


def sparse_tables(model: nn.Module) -> list[Any]:
    return [one for one in model.modules() if isinstance(one, (nn.Embedding, nn.EmbeddingBag)) and one.sparse]


def of_process(before: Process, plan: Plan, sets_tf32: bool) -> list[str]:
    changes = []
    if dist.is_initialized() and not before.has_process_group:
        changes.append(f"torch.distributed is initialised, with a world size of {plan.world_size}.")
    if torch.get_num_threads() != before.threads:
        changes.append(
            f"torch's threads go from {before.threads} to {torch.get_num_threads()}, this rank's share of "
            "the machine. Set OMP_NUM_THREADS to choose."
        )
    if sets_tf32:
        changes.append(f"TF32 is turned {'on' if plan.settings.tf32 else 'off'} for the whole process.")
    return changes


def tune_allocator(state: ModelState, plan: Plan, hw: Accelerator) -> list[str]:
    """On the host, a fused model would spend a fifth of its step faulting in fresh pages."""
    if not (hw.capabilities.host_memory and plan.settings.kernels and transformers_models(state.model)):
        return []
    hw.tune_process()
    return [
        "The process keeps the memory of freed tensors for the next step, unless you have set the "
        "allocator's options yourself. Pass kernels=False to leave the allocator alone."
    ]


def of_model(state: ModelState, plan: Plan, hw: Accelerator) -> list[str]:
    """Called while the model is as the script made it."""
    settings, model, precision = plan.settings, state.model, Precision.of(plan)
    number_format, is_split = precision.format, plan.mesh.is_split
    changes = []
    if any(tensor.device != hw.device for tensor in (*model.parameters(), *model.buffers())):
        changes.append(f"Parameters and buffers are put on the {hw.name} device.")
    if not state.has_builder and plan.world_size > 1:
        changes.append(
            "Parameters and buffers start from rank 0's, and buffers follow rank 0's after each step."
        )
    dtypes = [state[name].dtype for name in state.shapes if name not in state.kept_halves]
    if cast := [dtype for dtype in dtypes if dtype.is_floating_point and dtype != torch.float32]:
        changes.append(
            f"{len(cast)} parameters are cast from {str(cast[0]).removeprefix('torch.')} to float32."
        )
    if state.kept_halves:
        changes.append(f"{len(state.kept_halves)} frozen parameters keep their half precision.")
    if precision.copies:
        changes.append(f"The model computes with {number_format} weights, and the engine keeps fp32 masters.")
    if is_split or settings.zero == 3:
        changes.append(
            "model.parameters() holds this rank's shards. engine.state_dict() gives whole weights."
        )
    if plan.mesh.pipeline > 1:
        changes.append("The modules of other pipeline stages are replaced by stand-ins without parameters.")
    if settings.zero == 3 and not uses_fsdp(plan):
        changes.append("Parameters are empty between passes, so a write into one, such as a clamp, is lost.")
    is_plain = ENGINES[settings.engine] in (SINGLE, DDP) and not is_split and not settings.delay_allreduce
    if number_format == "fp16" or not is_plain:
        changes.append("Each parameter's .grad is scaled, sharded or not yet reduced, so clip with clip=.")
    autocast = "" if number_format == "fp32" else f"runs under {number_format} autocast, returns fp32, and "
    changes.append(
        f"The model's forward {autocast}draws random numbers from the seed and the step in training."
    )
    if plan.data_parallel > 1 and (count := len(batch_norms(model))):
        changes.append(
            f"{count} batch norm layers take their statistics over all ranks, so in training mode every rank "
            "must call the model."
        )
    if sparse_tables(model):
        changes.append("The gradients of sparse embeddings are made dense.")
    if settings.tile_linear > 1:
        changes.append(f"Linear layers and MLPs compute in {settings.tile_linear} tiles.")
    if settings.checkpoint_activations:
        changes.append(
            "Blocks are recomputed in the backward pass, with their forward hooks. A Transformers model has "
            "its own gradient checkpointing turned on, or else use_cache turned off."
        )
    if settings.offload_activations and not hw.capabilities.host_memory:
        changes.append("Saved activations wait in host memory.")
    if settings.compile:
        changes.append("Each repeated block's forward, or else the model's, is compiled.")
    return changes


def of_optimizer(updater: Updater, sharded: bool) -> list[str]:
    changes = []
    for optimizer in updater.optimizers if updater.is_scripts_own else ():
        held = "this rank's part of the fp32 weights" if sharded else "the fp32 weights"
        changes.append(
            f"Your {type(optimizer).__name__} now holds {held}, with its state. The engine steps "
            "it, and its zero_grad does nothing while gradients are still being accumulated."
        )
    for scheduler in updater.rates.schedulers:
        who = "The engine steps" if steps_by_itself(scheduler) else "The script steps"
        when = " once for each update" if steps_by_itself(scheduler) else ""
        changes.append(f"{who} the {type(scheduler).__name__}{when}, and checkpoints keep its state.")
    return changes


def caveats(state: ModelState, plan: Plan) -> list[str]:
    settings, notes = plan.settings, []
    if state.kept_halves and settings.precision == "fp32":
        notes.append(
            "The precision is fp32, but the layers with frozen half-precision weights compute in half "
            "precision, as they do in plain PyTorch. The losses therefore differ between layouts and kernels "
            "by its rounding. For the same curve everywhere, load the model with dtype=torch.float32."
        )
    has_norms = bool(batch_norms(state.model))
    if has_norms and (settings.accumulation or (2 if settings.micro_batch else 1)) > 1:
        notes.append(
            "Batch norm takes its statistics over each micro-batch, not over the step's batch, so the result "
            "depends on the micro-batch size and the number of ranks."
        )
    may_part = has_norms or uses_fsdp(plan) or settings.zero == 3
    is_unchecked = not state.spec.static_graph and not settings.find_unused_parameters
    if may_part and plan.data_parallel > 1 and is_unchecked:
        notes.append(
            "With find_unused_parameters off, nothing checks that all ranks call the same modules. If a "
            "branch depends on the data, the result is wrong."
        )
    return notes
