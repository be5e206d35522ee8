"""Which of the backend's own kernels the model will use."""

from accel.plan.draft import Draft


def choose_kernels(draft: Draft) -> None:
    settings, capabilities = draft.settings, draft.capabilities
    if settings.fuse is None:
        draft.choose("fuse", False, "a Transformers model keeps its own layers; --fuse gives it accel's")
    elif settings.fuse:
        draft.choose("fuse", True, "a Transformers model gets accel's attention, loss and kernels")
    if not settings.kernels:
        draft.choose("kernels", False, "every layer runs as plain PyTorch")
    elif capabilities.fused_kernels:
        names = ", ".join(sorted(capabilities.fused_kernels))
        draft.choose("kernels", True, f"{draft.machine.backend} has {names}")
    else:
        draft.choose("kernels", True, f"{draft.machine.backend} has none, so layers run as plain PyTorch")
