"""One layout of one model on one machine, which is what the estimates of memory and traffic are made for."""

from dataclasses import dataclass
from functools import cached_property

from accel.backends.capabilities import Capabilities
from accel.plan.engines import ENGINES, EngineKind, runs_on_fsdp
from accel.plan.fit.share import Share, shares
from accel.plan.layout import MeshShape, mesh_of
from accel.plan.machine import Machine
from accel.plan.settings import Settings
from accel.plan.shape import ModelShape


@dataclass(frozen=True)
class Job:
    """`settings` have no "auto" left."""

    settings: Settings
    machine: Machine
    shape: ModelShape
    # The elements in the gradient bucket of a DeepSpeed config.
    reduce_bucket: int | None = None

    @cached_property
    def mesh(self) -> MeshShape:
        return mesh_of(self.settings, self.machine.world_size)

    @property
    def shares(self) -> tuple[Share, ...]:
        return shares(self.shape, self.mesh.pipeline, self.mesh.tensor)

    @property
    def capabilities(self) -> Capabilities:
        return self.machine.capabilities

    @property
    def engine(self) -> EngineKind:
        return ENGINES[self.settings.engine]

    @property
    def on_fsdp(self) -> bool:
        return runs_on_fsdp(self.engine, self.mesh.is_split)

    @property
    def on_zero(self) -> bool:
        """Whether DeepSpeed partitions the state."""
        return bool(self.settings.zero) and not self.on_fsdp

    @property
    def micro_batches(self) -> int:
        return self.settings.accumulation or 1

    @property
    def compute_size(self) -> int:
        """Bytes of a number in a matmul."""
        return 4 if self.settings.precision == "fp32" else 2

    @property
    def weight_size(self) -> int:
        """Bytes of a weight as the model's layers see it. Under autocast that is fp32."""
        casts_weights = self.on_fsdp or self.on_zero or self.settings.precision == "fp16-master"
        return self.compute_size if casts_weights else 4
