"""The one update that every engine runs on its pieces: unscale, clip, and step the optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from accel.backends.base import Accelerator
from accel.engines import world
from accel.engines.pieces import Piece
from accel.optim.kernels import build_optimizer
from accel.optim.moments import MomentOptimizer
from accel.optim.norms import squared_norms
from accel.plan.plan import Plan
from accel.precision import LossScaler, compute_format


@dataclass(frozen=True)
class StepReport:
    lr: float
    # Before clipping. None where nothing needed it: no clipping, no loss scale and nobody watching.
    grad_norm: Tensor | None
    skipped: bool
    loss_scale: float | None


class Updater:
    def __init__(
        self, pieces: list[Piece], names: list[str], sharded: bool, plan: Plan, hw: Accelerator
    ) -> None:
        """`names` are the whole model's trainable parameters; `sharded` says that no rank has them all."""
        self.pieces = [piece for piece in pieces if piece.trainable]
        self._empty = [piece.master for piece in self.pieces if not piece.master.numel()]
        self.updates = 0
        self.always_measure_norm = False
        self._plan, self._hw, self._sharded = plan, hw, sharded
        self._device = self.pieces[0].master.device if self.pieces else hw.device
        row_of = {name: row for row, name in enumerate(names)}
        self._table_rows = len(names)
        self._places = {id(piece.master): (row_of[piece.name], piece.primary) for piece in self.pieces}

        settings = plan.settings
        self.scaler = LossScaler(hw, settings) if compute_format(settings.precision) == "fp16" else None
        # bf16 needs no loss scale, but a step that overflowed all the same must not reach the weights.
        self._checks_finite = settings.precision == "bf16"
        self.optimizer = build_optimizer(self._groups(settings.weight_decay), settings, hw)
        if sharded and isinstance(self.optimizer, MomentOptimizer):
            self.optimizer.sum_over_shards = self._sum_over_shards
        # A factory's own rates stand, under our schedule, unless a rate was asked for.
        own_rates = callable(settings.optimizer) and not plan.rate_was_given
        self._rate_factors = [
            float(group["lr"]) / settings.lr if own_rates else 1.0 for group in self.optimizer.param_groups
        ]

    def _groups(self, weight_decay: float) -> list[dict]:
        decays = [weight_decay if len(piece.whole_shape) >= 2 else 0.0 for piece in self.pieces]
        groups = [
            {
                "params": [p.master for p, own in zip(self.pieces, decays, strict=True) if own == decay],
                "weight_decay": decay,
            }
            for decay in sorted(set(decays), reverse=True)
        ]
        # A pipeline stage may have nothing to train, and torch refuses an optimizer of nothing.
        return groups or [{"params": [torch.zeros(1, device=self._device)], "weight_decay": 0.0}]

    @torch.no_grad()
    def update(self, divisor: float = 1.0) -> StepReport:
        """Step from the masters' gradients, each `divisor` times too large, and clear them. Collective."""
        # The CUDA kernels of apex and DeepSpeed silently skip their work when a list ends in an empty tensor.
        for master in self._empty:
            master.grad = None
        live = [piece for piece in self.pieces if piece.master.grad is not None]
        clip = self._plan.settings.clip
        norm = None
        if clip or self.scaler or self._checks_finite or self.always_measure_norm:
            squared = self._squared_norm(live)
            if self.scaler:
                divisor *= self.scaler.scale
                # Hardware that saturates leaves no inf to spread, so the ranks compare notes.
                if world.any_rank(self.scaler.overflowed(squared)):
                    return self._finish(torch.full_like(squared, torch.inf), skipped=True)
            elif self._checks_finite and not squared.isfinite():
                return self._finish(squared, skipped=True)
            norm = squared.sqrt() / divisor
        if clip and norm is not None:
            self._divide(live, ((norm + 1e-6) / clip).clamp(min=1) * divisor)
        elif divisor != 1:
            self._divide(live, torch.full((), divisor, device=self._device))
        rate = self._plan.schedule.rate(self.updates + 1)
        for group, factor in zip(self.optimizer.param_groups, self._rate_factors, strict=True):
            group["lr"] = rate * factor
        self.optimizer.step()
        return self._finish(norm, skipped=False)

    def skip(self) -> StepReport:
        """Record an overflow that the engine found by itself, on every rank."""
        infinite = torch.full((), torch.inf, device=self._device)
        if self.scaler:
            self.scaler.overflowed(infinite)
        return self._finish(infinite, skipped=True)

    def idle(self) -> StepReport:
        """The report of a step whose batch counted nothing."""
        return StepReport(self._rate(), torch.zeros(()), True, self.scaler.scale if self.scaler else None)

    def _rate(self) -> float:
        return self._plan.schedule.rate(self.updates + 1) * self._rate_factors[0]

    def _finish(self, norm: Tensor | None, skipped: bool) -> StepReport:
        report = StepReport(self._rate(), norm, skipped, self.scaler.scale if self.scaler else None)
        self.updates += not skipped
        if self.scaler:
            self.scaler.update(skipped)
        for piece in self.pieces:
            piece.master.grad = None
        vars(self.optimizer).pop("grad_scale", None)
        return report

    def _squared_norm(self, live: list[Piece]) -> Tensor:
        grads = [piece.master.grad for piece in live if piece.primary or not self._sharded]
        squared = squared_norms([grad for grad in grads if grad is not None]).sum().to(self._device)
        return world.sum_over_ranks(squared) if self._sharded else squared

    def _divide(self, live: list[Piece], divisor: Tensor) -> None:
        if self._plan.settings.optimizer_kernel == "torch-fused" and self._hw.capabilities.fused_grad_scale:
            # The fused kernel divides as it reads, which saves a pass over the gradients.
            vars(self.optimizer)["grad_scale"] = divisor
        elif live:
            torch._foreach_div_(
                [piece.master.grad for piece in live if piece.master.grad is not None], divisor
            )

    def _sum_over_shards(self, masters: Sequence[Tensor], sums: Tensor) -> Tensor:
        places = [self._places[id(master)] for master in masters]
        rows = torch.tensor([row for row, _ in places], dtype=torch.long).to(self._device, non_blocking=True)
        primary = torch.tensor([own for _, own in places], dtype=torch.float).to(
            self._device, non_blocking=True
        )
        table = torch.zeros(self._table_rows, sums.shape[1], device=self._device)
        table[rows] = sums.to(self._device) * primary[:, None]
        return world.sum_over_ranks(table)[rows]
