"""Which of the backend's own kernels the model will use."""

from accel.plan.draft import Draft


def choose_kernels(draft: Draft) -> None:
    settings, capabilities = draft.settings, draft.capabilities
    if settings.fuse is None:
        draft.choose("fuse", False, "a Transformers model keeps its own layers; --fuse gives it accel's")
    elif settings.fuse:
        draft.choose("fuse", True, "a Transformers model gets accel's attention, loss and kernels")
    names = ", ".join(sorted(capabilities.fused_kernels | capabilities.attention_kernels))
    if not settings.kernels:
        reason = "every layer runs as plain PyTorch"
    elif not names:
        reason = f"{draft.machine.backend} has none, so layers run as plain PyTorch"
    elif settings.compile and capabilities.host_memory and not capabilities.traceable_kernels:
        reason = f"{draft.machine.backend}'s own give way to the compiler"
    else:
        reason = f"from {capabilities.kernel_library or 'the backend itself'}: {names}"
    draft.choose("kernels", settings.kernels, reason)
