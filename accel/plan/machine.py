"""The facts that a plan is made from."""

import os
from dataclasses import dataclass, field

from accel.backends.capabilities import Capabilities, Library
from accel.backends.host import host_memory
from accel.backends.ranks import current_ranks, slurm_size_variable
from accel.backends.selection import select


@dataclass(frozen=True)
class Machine:
    backend: str
    backend_reason: str
    capabilities: Capabilities
    # Bytes on one device, and on one node's host.
    device_memory: int
    host_memory: int
    world_size: int = 1
    # Ranks and devices on one node.
    local_size: int = 1
    device_count: int = 1
    apex: Library = field(default_factory=lambda: Library(problem="NVIDIA's apex is not installed"))
    deepspeed: Library = field(default_factory=lambda: Library(problem="DeepSpeed is not installed"))
    # The hardware's name under --for, or None for the machine at hand.
    profile: str | None = None

    def library(self, name: str) -> Library:
        """What is known of an optional library. Any other, such as torch, is there and lacks nothing."""
        return {"apex": self.apex, "deepspeed": self.deepspeed}.get(name) or Library()

    @property
    def ranks_per_device(self) -> int:
        return -(-self.local_size // max(1, self.device_count)) if self.capabilities.host_memory else 1

    @property
    def memory_per_rank(self) -> int:
        """Ranks that share a device, or the host, share its memory."""
        return self.device_memory // self.ranks_per_device


def describe(backend: str | None = None, nproc: int | None = None) -> Machine:
    """The machine at hand: the job that this process is part of, or else one of `nproc` processes."""
    from accel.backends import apex, deepspeed  # Adapters may load torch; the rest of the planner does not.

    hw, reason = select(backend)
    ranks = current_ranks()
    launched = ranks.world_size > 1
    devices = hw.device_count()
    if launched and devices == 1 and not hw.capabilities.shared_device and _device_per_task(ranks.world_size):
        devices = ranks.local_world_size
    return Machine(
        backend=hw.name,
        backend_reason=reason,
        capabilities=hw.capabilities,
        device_memory=hw.total_memory(),
        host_memory=host_memory(),
        world_size=ranks.world_size if launched else nproc or 1,
        local_size=ranks.local_world_size if launched else nproc or 1,
        device_count=devices,
        apex=apex.probe(),
        deepspeed=deepspeed.probe(hw.capabilities, hw.device_type),
    )


def _device_per_task(world_size: int) -> bool:
    """Whether the ranks are the tasks of `srun --gpus-per-task`, each of which sees only its own device."""
    bound = "SLURM_GPUS_PER_TASK" in os.environ or "gres" in os.environ.get("SLURM_TRES_PER_TASK", "")
    return bound and os.environ.get(slurm_size_variable(os.environ)) == str(world_size)
