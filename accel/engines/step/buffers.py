"""Keeps a model's buffers alike on all ranks, so that what is evaluated is what is saved."""

import logging

import torch
from torch import Tensor

from accel.engines.optimizers.verdict import Verdict
from accel.parallel.batch_norm import batch_norms
from accel.parallel.peers import Peers
from accel.parallel.state import ModelState

log = logging.getLogger("accel")


class Buffers:
    def __init__(self, state: ModelState, peers: Peers | None, may_skip_steps: bool) -> None:
        """`peers` are the ranks whose buffers might drift apart, if there are any."""
        self._peers = peers or Peers()
        self._model = state.model
        statistics = [
            f"{name}.{buffer}".lstrip(".")
            for name, norm in batch_norms(state.model).items()
            for buffer in ("running_mean", "running_var", "num_batches_tracked")
            if getattr(norm, buffer) is not None
        ]
        known = {id(buffer) for buffer in self._named(statistics)}
        others = [name for name in state.held_buffers if id(self._model.get_buffer(name)) not in known]
        self._shapes = {name: self._model.get_buffer(name).shape for name in others if peers}
        self._statistics = [name for name in statistics if may_skip_steps and "running" in name]
        self._last_good = [buffer.clone() for buffer in self._named(self._statistics)]
        self._has_warned = False

    def _named(self, names: list[str]) -> list[Tensor]:
        return [self._model.get_buffer(name) for name in names]

    def end_step(self, step: int, verdict: Verdict) -> None:
        """Collective."""
        if self._statistics and (verdict.known or verdict.flag is not None):
            # The batch that spoilt the gradients has been counted into the running statistics too.
            buffers = self._named(self._statistics)
            now, good = (torch.cat([each.flatten() for each in kind]) for kind in (buffers, self._last_good))
            stays = now.isfinite() if verdict.flag is None else now.isfinite() | ~verdict.flag
            torch._foreach_copy_(
                buffers, torch.where(stays, now, good).split([len(each) for each in buffers])
            )
        self.remember()
        if self._shapes:
            # A comparison makes the host wait for the device, so it is made ever more seldom.
            self._copy_from_first_rank(compare=not self._has_warned and step.bit_count() == 1)

    def remember(self) -> None:
        if self._statistics:
            torch._foreach_copy_(self._last_good, self._named(self._statistics))

    @torch.no_grad()
    def _copy_from_first_rank(self, compare: bool) -> None:
        buffers = dict(zip(self._shapes, self._named(list(self._shapes)), strict=True))
        # A cache may have grown with a rank's own samples.
        resized = self._peers.gather_numbers(
            *(buffers[name].shape != shape for name, shape in self._shapes.items())
        )
        by_kind: dict[object, list[str]] = {}
        for name, flags in zip(buffers, zip(*resized, strict=True), strict=True):
            if not any(flags) and buffers[name].numel() and not buffers[name].is_sparse:
                by_kind.setdefault((buffers[name].dtype, buffers[name].device), []).append(name)
        differing = []
        for names in by_kind.values():
            flat = torch.cat([buffers[name].reshape(-1) for name in names])
            self._peers.copy_from_first(flat)
            for name, values in zip(
                names, flat.split([buffers[name].numel() for name in names]), strict=True
            ):
                values = values.view(buffers[name].shape)
                if compare and not torch.equal(values, buffers[name]):
                    differing.append(name)
                # Through `data`, because another engine's backward pass may still need this buffer.
                buffers[name].data.copy_(values)
        found = [name for names in self._peers.gather_objects(differing) for name in names] if compare else []
        self._has_warned |= bool(found)
        if found and self._peers.index == 0:
            log.warning(
                "The buffer %s depends on each rank's own rows. All ranks take rank 0's after each step, "
                "which is not what one process would compute. Update it from engine.reduce or engine.gather.",
                found[0],
            )
