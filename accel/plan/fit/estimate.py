"""The tensor memory of the fullest device during a step."""

from dataclasses import asdict, dataclass, replace

from accel.backends.reporting import format_bytes
from accel.plan.fit.job import Job
from accel.plan.fit.moments import Step
from accel.plan.fit.share import Share
from accel.plan.fit.state import model_state
from accel.plan.fit.traffic import traffic

# The planner leaves this much for the device's runtime, fragmentation and its own error.
HEADROOM = 0.1
_PARTS = ("weights", "gradients", "optimizer", "activations", "temporaries")


@dataclass(frozen=True)
class Memory:
    """Bytes. Each part is at its largest, and they are not all so at once: `peak` can be below their sum."""

    weights: int
    gradients: int
    # The moments, and the fp32 masters where the weights are half.
    optimizer: int
    activations: int
    temporaries: int
    peak: int
    capacity: int
    # What offload keeps on one node's host, and that host's memory.
    host: int
    host_capacity: int
    # What one device sends to others in a step.
    sent: int
    # By a run with shapes only, which `accel plan --script` makes.
    measured: bool = False

    @property
    def fits(self) -> bool:
        return self.peak <= self.capacity and self.host <= self.host_capacity

    @property
    def has_headroom(self) -> bool:
        return (
            self.peak <= (1 - HEADROOM) * self.capacity and self.host <= (1 - HEADROOM) * self.host_capacity
        )

    def to_json(self) -> dict[str, int | bool]:
        return {**asdict(self), "fits": self.fits}

    def lines(self) -> list[str]:
        verdict = "fits" if self.has_headroom else "fits, barely" if self.fits else "does not fit"
        rows = [(part, getattr(self, part), "") for part in _PARTS]
        rows.append(("peak", self.peak, f"of {format_bytes(self.capacity)}: {verdict}"))
        if self.host:
            rows.append(("host, per node", self.host, f"of {format_bytes(self.host_capacity)}"))
        if self.sent:
            rows.append(("sent per step", self.sent, ""))
        lines = [f"  {name:14} {format_bytes(size):>9}  {remark}".rstrip() for name, size, remark in rows]
        how = "rank 0, measured with shapes only" if self.measured else "the fullest device, estimated"
        return [f"memory on {how}", *lines]


def estimate(job: Job) -> Memory:
    """For a model without an architecture, activations and their traffic are left out."""
    model = job.shape.architecture
    hidden = model.seq_len * model.hidden if model else 0
    sent = round(max(traffic(job, share, hidden).between_devices for share in job.shares))
    stages = [_on_rank(job, share, sent) for share in job.shares]
    fullest = max(stages, key=lambda memory: memory.peak)
    return replace(fullest, host=max(memory.host for memory in stages))


def _on_rank(job: Job, share: Share, sent: int) -> Memory:
    state = model_state(job, share)
    step = Step(job, share, state)
    moments = list(step.moments())
    return Memory(
        weights=round(state.weights),
        gradients=round(state.gradients),
        optimizer=round(state.optimizer),
        activations=round(max(moment.activations for moment in moments)),
        temporaries=round(max(moment.temporaries for moment in moments)),
        peak=round(state.weights + state.optimizer + max(map(sum, moments))),
        capacity=job.machine.memory_per_rank,
        host=round((state.host + step.on_host) * job.machine.local_size),
        host_capacity=job.machine.host_memory,
        sent=sent,
    )
