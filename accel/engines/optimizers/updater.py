"""The one update that every engine runs on its pieces: unscale, clip, and step the optimizer."""

import logging
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base import Accelerator
from accel.backends.kernel_checks import kernels_enabled
from accel.backends.transfers import upload
from accel.engines.optimizers import binding
from accel.engines.optimizers.rates import Rates, Schedulers, steps_by_itself
from accel.engines.optimizers.report import StepReport
from accel.engines.optimizers.verdict import Verdict
from accel.errors import SettingsError
from accel.optim.kernels import build_optimizer, counts_steps_by_group
from accel.optim.moments import MomentOptimizer
from accel.optim.norms import squared_norms
from accel.optim.skipping import can_skip_on_device, step_unless
from accel.parallel import world
from accel.parallel.pieces import Piece
from accel.parallel.state import ModelState
from accel.plan.plan import Plan
from accel.precision import LossScaler, compute_format

log = logging.getLogger("accel")


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class Updater:
    def __init__(
        self,
        pieces: list[Piece],
        state: ModelState,
        sharded: bool,
        plan: Plan,
        hw: Accelerator,
        scheduler: Schedulers,
    ) -> None:
        """`sharded` says that no rank has all the masters."""
        self.settings = settings = plan.settings
        # The updates that are known to have been made, and the steps since then.
        self._updates = 0
        self._unsettled: list[Verdict] = []
        self.always_measure_norm = False
        # Whether a step's gradients are being added up, used by the optimizer, or thrown away.
        self.accumulating = self.stepping = self.dropping = False
        # A weak reference to what the optimizer's zero_grad does while gradients are being added up.
        self.on_zero_grad: Callable[[], Callable[[], None] | None] = lambda: None
        # Trainable parameters that the script has frozen for this step.
        self.frozen: Collection[str] = ()
        self.notes: list[str] = []
        self._state, self._hw, self._sharded = state, hw, sharded
        self._rows = {name: row for row, name in enumerate(state.shapes)}
        self._by_master: dict[int, Piece] = {}
        self._take(pieces)
        self._device = self.pieces[0].master.device if self.pieces else hw.device
        self.scaler = LossScaler(hw, settings) if compute_format(settings.precision) == "fp16" else None

        own = binding.scripts_own(settings.optimizer)
        self.is_scripts_own = bool(own)
        self._lr_was_given = plan.lr_was_given
        self.optimizers = own or [self._build(self.pieces)]
        if plan.lr_was_given:
            for group in self.groups:
                group["lr"] = settings.lr
        self.first_options = [options_of(group) for group in self.groups]
        self._members: set[int] = set()
        self._bind()
        if sharded and callable(settings.optimizer):
            shapes = {id(piece.master): piece.whole_shape for piece in self.pieces}
            self.notes = world.together(
                lambda: binding.check_can_shard(self.optimizers[0], shapes, self._device)
            )[0]
        self._schedule = plan.schedule
        self.rates = Rates(self.optimizers, plan.schedule, scheduler)
        self._has_warned = False
        for optimizer in self.optimizers:
            if isinstance(optimizer, MomentOptimizer):
                optimizer.sum_over_shards = self._sum_over_shards if sharded else None
            binding.claim(optimizer, self)
        self._has_events = self._device.type != "cpu" and hw.event() is not None

    @property
    def updates(self) -> int:
        """The steps that were not skipped. It may wait for the device."""
        self.settle()
        return self._updates

    @updates.setter
    def updates(self, count: int) -> None:
        self.settle()
        self._updates = count

    @property
    def _next_update(self) -> int:
        """Its number, unless the device has skipped a step that the host has not heard of."""
        return self._updates + sum(not verdict.known for verdict in self._unsettled) + 1

    def settle(self) -> None:
        """Wait until the optimizer's counts and the schedule allow for every skipped step."""
        for verdict in self._unsettled:
            verdict.wait()
        self._poll()

    def _poll(self) -> None:
        for verdict in self._unsettled:
            verdict.poll()
        self._updates += sum(verdict.known is False for verdict in self._unsettled)
        self._unsettled = [verdict for verdict in self._unsettled if verdict.known is None]

    def end_step(self, report: StepReport) -> None:
        """Step the schedulers, unless the step was skipped. It does not wait for the device."""
        self._poll()
        if report.verdict.known is None and self.rates.schedulers:
            report.verdict.if_skipped(self._advance_revocably(), before_next_update=True)
        elif not report.verdict.known:
            self.rates.advance()

    def _advance_revocably(self) -> Callable[[], None]:
        """Step the schedulers. Returns what takes that back."""
        rates, groups = self.rates, self.groups
        states, before = deepcopy(rates.state()), deepcopy([options_of(group) for group in groups])
        rates.advance()
        after = deepcopy([options_of(group) for group in groups])

        def take_back() -> None:
            # A scheduler that the script steps by itself has not moved here.
            stepped = map(steps_by_itself, rates.schedulers)
            rates.restore(
                [old if own else now for old, now, own in zip(states, rates.state(), stepped, strict=True)]
            )
            for group, old, new in zip(groups, before, after, strict=True):
                # What the script has written since then stays.
                group.update({key: old[key] for key in old if group[key] == new[key] != old[key]})

        return take_back

    @property
    def groups(self) -> list[dict[str, Any]]:
        return binding.groups_of(self.optimizers)

    @property
    def checks_gradients(self) -> bool:
        """Whether the norm is computed, so that a step whose gradients are not finite is skipped."""
        return bool(self.settings.clip or self.settings.precision != "fp32" or self.always_measure_norm)

    def holds(self, name: str) -> bool:
        self._bind_new_groups()
        return name in self._all_pieces and id(self._all_pieces[name].master) in self._members

    def add_trainable(self, pieces: list[Piece], names: Collection[str]) -> None:
        """`pieces` replace the former ones, and those with these names have been unfrozen."""
        self._take(pieces)
        if not self.is_scripts_own:
            added = self._build([piece for piece in self.pieces if piece.name in names])
            for group in added.param_groups:
                self._add_group(group)
            # Some optimizers make their state only in their constructor, as torch 2.7's Adagrad does.
            self.optimizers[0].state.update(added.state)
        self._bind()

    def _add_group(self, group: dict[str, Any]) -> None:
        (optimizer,) = self.optimizers
        if self._lr_was_given:
            group["lr"] = self.settings.lr
        if options_of(group) in self.first_options and not counts_steps_by_group(optimizer):
            known = optimizer.param_groups[self.first_options.index(options_of(group))]
            for key in {"params", "param_names"} & known.keys():
                known[key] += group[key]
        else:
            self.first_options.append(options_of(group))
            optimizer.add_param_group(group)

    def _take(self, pieces: list[Piece]) -> None:
        self._all_pieces = {piece.name: piece for piece in pieces}
        self._by_master |= {id(piece.master): piece for piece in pieces}
        self.pieces = [piece for piece in pieces if piece.trainable]

    def _build(self, pieces: list[Piece]) -> Optimizer:
        weight_decay = self.settings.weight_decay
        decays = [weight_decay if len(piece.whole_shape) >= 2 else 0.0 for piece in pieces]
        groups = [
            {
                "params": [p.master for p, own in zip(pieces, decays, strict=True) if own == decay],
                "weight_decay": decay,
            }
            for decay in sorted(set(decays), reverse=True)
        ]
        # A pipeline stage may have nothing to train, and torch refuses an optimizer of nothing.
        groups = groups or [{"params": [torch.zeros(1, device=self._device)], "weight_decay": 0.0}]
        named = [(piece.name, piece.master) for piece in pieces]
        optimizer = build_optimizer(groups, self.settings, self._hw, named)
        binding.check_can_step(optimizer)
        return optimizer

    def _name_of(self, tensor: Tensor) -> str | None:
        piece = self._by_master.get(id(tensor))
        return piece.name if piece else self._state.name_of(tensor)

    def _bind(self) -> None:
        for optimizer in self.optimizers:
            binding.check_members(optimizer, self._name_of)
            binding.bind(optimizer, self._name_of, self._all_pieces)
        members = [id(master) for group in self.groups for master in group["params"]]
        self._members, self._bound_count = set(members), len(members)

    def _bind_new_groups(self) -> None:
        """The script may have called `add_param_group`."""
        if sum(len(group["params"]) for group in self.groups) != self._bound_count:
            self._bind()

    def check_script(self) -> None:
        """Take up what the script has done to the optimizer since the last step. Collective."""
        self._bind_new_groups()
        self.rates.check_not_stepped_twice()
        if world.size() > 1 and not isinstance(self.settings.optimizer, str):
            update = self._next_update
            rates, updates = zip(*world.gather_numbers(self.rates.first(update), update), strict=True)
            # One rank may hear of a skipped step before another does.
            if len(set(rates)) > 1 and len(set(updates)) == 1:
                raise SettingsError(
                    f"The ranks have different learning rates, from {min(rates):g} to {max(rates):g}. Give a "
                    "scheduler the same value on every rank, such as a mean from engine.eval_step."
                )

    @torch.no_grad()
    def update(self, divisor: float = 1.0) -> StepReport:
        """Step from the masters' gradients, each `divisor` times too large, and clear them. Collective."""
        for verdict in self._unsettled:
            # The device has a whole forward and backward pass queued behind that step, so it stays busy.
            if verdict.blocks_next_update or not self._schedule.is_flat:
                verdict.wait()
        self._poll()
        if self.dropping:
            self._clear_gradients()
            return self.idle()
        with kernels_enabled(self.settings.kernels):
            return self._clip_and_step(self._live_pieces(), divisor)

    def _clip_and_step(self, live: list[Piece], divisor: float) -> StepReport:
        clip, capabilities = self.settings.clip, self._hw.capabilities
        norm, verdict = None, Verdict(False)
        if self.checks_gradients:
            squared = self._squared_norm(live)
            if self.scaler:
                divisor *= self.scaler.scale
                # A 910A clamps fp16 instead of producing inf, so each rank must report its own overflow.
                if world.any_rank(self.scaler.overflowed(squared)):
                    return self._finish(torch.full_like(squared, torch.inf), Verdict(True))
            elif self._has_events and all(can_skip_on_device(one, capabilities) for one in self.optimizers):
                verdict = Verdict.on_device(~squared.isfinite(), self._hw)
            elif not squared.isfinite():
                return self._finish(squared, Verdict(True))
            norm = squared.sqrt() / divisor
        if clip and norm is not None:
            self._divide(live, ((norm + 1e-6) / clip).clamp(min=1) * divisor)
        elif divisor != 1:
            self._divide(live, torch.full((), divisor, device=self._device))
        self.stepping = True
        try:
            with self.rates.scheduled(self._next_update):
                for optimizer in self.optimizers:
                    if verdict.flag is None:
                        optimizer.step()
                    elif undo := step_unless(verdict.flag, optimizer, capabilities):
                        verdict.if_skipped(undo, before_next_update=True)
        finally:
            self.stepping = False
        return self._finish(norm, verdict)

    def _live_pieces(self) -> list[Piece]:
        live = []
        for piece in self.pieces:
            master = piece.master
            if (grad := master.grad) is None:
                continue
            if grad.is_sparse:
                master.grad = grad.to_dense()
            # The CUDA kernels of apex and DeepSpeed silently do nothing if a list ends in an empty tensor.
            if not master.numel() or piece.name in self.frozen:
                master.grad = None
            elif id(master) in self._members:
                live.append(piece)
            elif not self._has_warned and piece.primary:
                self._has_warned = True
                log.warning(
                    "%s has a gradient but is not in the optimizer, so it does not train. Add it with "
                    "optimizer.add_param_group, give accel.prepare a list of all optimizers, or freeze it.",
                    piece.name,
                )
        return live

    def skip(self) -> StepReport:
        """Record an overflow that the engine found by itself, on every rank."""
        infinite = torch.full((), torch.inf, device=self._device)
        if self.scaler:
            self.scaler.overflowed(infinite)
        return self._finish(infinite, Verdict(True))

    def idle(self) -> StepReport:
        """The report of a step that had nothing to learn from."""
        return self._report(torch.zeros(()), Verdict(True))

    def _report(self, norm: Tensor | None, verdict: Verdict) -> StepReport:
        scale = self.scaler.scale if self.scaler else None
        return StepReport.of(self.rates.first(self._next_update), norm, verdict, scale)

    def _finish(self, norm: Tensor | None, verdict: Verdict) -> StepReport:
        report = self._report(norm, verdict)
        self._unsettled.append(verdict)
        if self.scaler:
            self.scaler.update(bool(verdict.known))
        self._clear_gradients()
        vars(self.optimizers[0]).pop("grad_scale", None)
        return report

    def _clear_gradients(self) -> None:
        for piece in self.pieces:
            piece.master.grad = None

    def _squared_norm(self, live: list[Piece]) -> Tensor:
        grads = [piece.master.grad for piece in live if piece.primary or not self._sharded]
        squared = squared_norms([grad for grad in grads if grad is not None]).sum()
        squared = upload(squared, self._device)
        return world.sum_over_ranks(squared) if self._sharded else squared

    def _divide(self, live: list[Piece], divisor: Tensor) -> None:
        if self.settings.optimizer_kernel == "torch-fused" and self._hw.capabilities.fused_grad_scale:
            # The fused kernel divides as it reads, which saves a pass over the gradients.
            vars(self.optimizers[0])["grad_scale"] = divisor
        elif live:
            torch._foreach_div_(
                [piece.master.grad for piece in live if piece.master.grad is not None], divisor
            )

    def _sum_over_shards(self, masters: Sequence[Tensor], sums: Tensor) -> Tensor:
        pieces = [self._by_master[id(master)] for master in masters]
        places = [(self._rows[piece.name], piece.primary) for piece in pieces]
        rows = upload(torch.tensor([row for row, _ in places], dtype=torch.long), self._device)
        primary = upload(torch.tensor([own for _, own in places], dtype=torch.float), self._device)
        table = torch.zeros(len(self._rows), sums.shape[1], device=self._device)
        table[rows] = upload(sums, self._device) * primary[:, None]
        return world.sum_over_ranks(table)[rows]
