"""Acting on a plan's memory estimate: before a run, and when memory runs out all the same."""

from accel.backends.reporting import format_bytes
from accel.errors import SettingsError
from accel.plan.plan import Plan


def check_fits(plan: Plan) -> None:
    """Raise, with the memory that is needed and what would fit, if the estimate exceeds the memory."""
    memory = plan.memory
    if memory is None or memory.fits:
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
    lines = ["The run ran out of memory.", *(plan.memory.lines() if plan.memory else [])]
    if plan.memory and plan.memory.has_headroom:
        lines.append("That is within the device's size, so also check that nothing else is using the device.")
    return "\n".join([*lines, f"Next, try {next_setting(plan)}."])


def next_setting(plan: Plan) -> str:
    """The cheapest step that shrinks the larger part: what grows with the rows, or the model's state."""
    settings, memory = plan.settings, plan.memory
    own_model = plan.shape is not None and plan.shape.architecture is not None
    for_rows = []
    if settings.micro_batch is None:
        for_rows.append("--micro-batch 1, or any size below a rank's rows")
    elif settings.micro_batch > 1:
        for_rows.append(f"--micro-batch {-(-settings.micro_batch // 2)}")
    if not settings.checkpoint_activations:
        for_rows.append("--checkpoint-activations")

    for_state = []
    whole_model, zero = plan.data_parallel == plan.world_size, settings.zero or 0
    if plan.data_parallel > 1 and zero < (3 if whole_model else 1):
        for_state.append(f"--engine auto --zero {zero + 1}")
    if (
        whole_model
        and settings.offload != "all"
        and plan.machine
        and not plan.machine.capabilities.host_memory
    ):
        for_state.append(
            f"--engine auto --zero 3 --offload {'optimizer' if settings.offload == 'none' else 'all'}"
        )

    state_dominates = memory is not None and own_model and memory.activations < 0.1 * memory.peak
    options = for_state + for_rows if state_dominates else for_rows + for_state
    return options[0] if options else "more devices, a shorter --seq-len or a smaller model"
