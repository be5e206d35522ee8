"""Acting on a plan's memory estimate: before a run, and when memory runs out all the same."""

from accel.backends.reporting import format_bytes
from accel.errors import SettingsError
from accel.plan.engines import FSDP
from accel.plan.plan import Plan


def check_fits(plan: Plan) -> None:
    """Raise, with the memory that is needed and what would fit, if the estimate exceeds the memory."""
    memory = plan.memory
    if memory.fits:
        return
    if memory.peak > memory.capacity:
        need = (
            f"{format_bytes(memory.peak)} of memory on each device (weights {format_bytes(memory.weights)}, "
            f"gradients {format_bytes(memory.gradients)}, optimizer state {format_bytes(memory.optimizer)}, "
            f"activations {format_bytes(memory.activations)}), and each has {format_bytes(memory.capacity)}"
        )
    else:
        need = (
            f"{format_bytes(memory.host)} of host memory on a node, "
            f"which has {format_bytes(memory.host_capacity)}"
        )
    raise SettingsError(
        f"The run does not fit: {plan.parameters:,} parameters need about {need}. {plan.way_to_fit}"
    )


def out_of_memory_advice(plan: Plan) -> str:
    """The estimate and the next setting to try, for a run that ran out of memory."""
    lines = ["The run ran out of memory.", *plan.memory.lines()]
    if plan.memory.has_headroom:
        lines.append("That is within the device's size, so also check that nothing else is using the device.")
    return "\n".join([*lines, f"Next, try {next_setting(plan)}."])


def next_setting(plan: Plan) -> str:
    """The cheapest step that shrinks the larger part: the activations, or the model's state."""
    memory = plan.memory
    state_dominates = plan.shape.architecture is not None and memory.activations < 0.2 * memory.peak
    state, activations = _for_less_state(plan), _for_fewer_activations(plan)
    step = (state or activations) if state_dominates else (activations or state)
    return step or "more devices, a shorter --seq-len or a smaller model"


def _for_fewer_activations(plan: Plan) -> str | None:
    settings = plan.settings
    if settings.micro_batch is None:
        return "--micro-batch 1, or any size below a rank's share of the batch"
    if settings.micro_batch > 1:
        return f"--micro-batch {-(-settings.micro_batch // 2)}"
    return None if settings.checkpoint_activations else "--checkpoint-activations"


def _for_less_state(plan: Plan) -> str | None:
    settings, mesh = plan.settings, plan.mesh
    on_fsdp = mesh.is_split or settings.engine == FSDP.name
    if on_fsdp and mesh.replicas > 1:
        return f"--engine {FSDP.name} --zero 3 --shards {mesh.data_parallel}"
    if mesh.data_parallel > 1 and settings.zero < 3:
        return f"--engine auto --zero {settings.zero + 1}"
    if settings.offload == "all" or plan.machine.capabilities.host_memory:
        return None
    return (
        f"--engine auto --zero 3 --offload {'all' if on_fsdp or settings.offload != 'none' else 'optimizer'}"
    )
