"""The engine that stands on torch alone: one process, or any layout on the mesh."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

from accel.engines.base import Engine, LossFunction
from accel.engines.optimizers.report import StepReport
from accel.engines.step import metrics
from accel.engines.step.micro_batches import MicroBatch
from accel.parallel import batch_norm
from accel.parallel.data_parallel import cannot_unfreeze
from accel.parallel.mesh import uses_fsdp
from accel.parallel.parallelize import parallelize
from accel.parallel.pieces import Piece
from accel.parallel.pipeline import Passes, Pipeline
from accel.parallel.recompute import scratch_statistics
from accel.parallel.split_checks import check_gradients_agree


class TorchEngine(Engine):
    def _place(self) -> list[Piece]:
        stage, self._data_parallel = parallelize(
            self._placement, self.plan, self._precision, self.hw, self._lockstep
        )
        self._pipeline = Pipeline(stage, self._mesh, self.hw.device) if stage else None
        self._communicates_in_passes = self._data_parallel.communicates_in_passes
        self._gradients_agree = self._mesh.shape.tensor == 1
        return self._data_parallel.pieces

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        if self._mesh.shape.is_split:
            raise cannot_unfreeze(names, "a split model lays out its optimizer state once")
        self._data_parallel.make_trainable(names)
        return self._data_parallel.pieces

    def _gradient_takers(self) -> Iterable[Tensor]:
        return self._data_parallel.gradient_takers()

    def _has_final_gradients(self, last: bool) -> bool:
        return not self._mesh.shape.is_split and self._data_parallel.has_final_gradients(last)

    def _keeps_masters_apart(self) -> bool:
        # FSDP's parameters are the masters between passes.
        return self._precision.copies is not None and not uses_fsdp(self.plan)

    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._data_parallel.forget_gradients()

    def _split_logits(self) -> AbstractContextManager[None]:
        """Inside, cross-entropy and its gradient work on logits that are split by token."""
        return loss_parallel() if self._mesh.shape.tensor > 1 else nullcontext()

    def _run_loss(self, part: MicroBatch, loss_fn: LossFunction) -> Any:
        with self._split_logits():
            return super()._run_loss(part, loss_fn)

    def _before_backward(self, loss: Tensor) -> None:
        self._data_parallel.before_backward(loss)

    def _backward(self, loss: Tensor, last: bool) -> None:
        # A script's own loop may end a step after any pass.
        self._data_parallel.expect_more_passes(not last and not self._pending_passes)
        with self._split_logits():
            self._data_parallel.backward(loss, self._pending_passes <= 1, last)

    def _after_backward(self) -> None:
        self._data_parallel.after_backward()

    def _release_weights(self) -> None:
        self._data_parallel.release_weights()

    def _train(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        total = (
            super()._train(parts, loss_fn) if self._pipeline is None else self._train_stage(parts, loss_fn)
        )
        # The ranks of a tensor group all have the same loss.
        return torch.zeros_like(total) if self._mesh.tensor_rank else total

    def _train_stage(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        terms = [torch.zeros((), device=self.hw.device)]

        def finish(part: MicroBatch, result: Any) -> Tensor:
            loss = metrics.loss_of(result)
            terms.append(loss.detach() * part.share)
            return self._scaled(loss, part.share * self.plan.data_parallel)

        self._run_pipeline(parts, loss_fn, finish)
        return torch.stack(terms).sum()

    def _evaluate(self, parts: list[MicroBatch], loss_fn: LossFunction) -> list[metrics.Weighted]:
        results: list[metrics.Weighted] = []

        def finish(part: MicroBatch, result: Any) -> Tensor:
            results.append((part.share, metrics.numbers_of(result)))
            return metrics.loss_of(result)

        if self._pipeline is None:
            results = super()._evaluate(parts, loss_fn)
        else:
            self._run_pipeline(parts, loss_fn, finish)
        return [] if self._mesh.tensor_rank else results

    def _run_pipeline(
        self, parts: list[MicroBatch], loss_fn: LossFunction, finish: Callable[[MicroBatch, Any], Tensor]
    ) -> None:
        assert self._pipeline is not None
        self._pipeline.run(
            [
                Passes(
                    partial(self._stage_forward, part),
                    partial(self._run_loss, part, loss_fn),
                    partial(finish, part),
                    partial(self._stage_backward, part, part is parts[-1]),
                )
                for part in parts
            ]
        )

    @contextmanager
    def _stage_forward(self, part: MicroBatch) -> Iterator[None]:
        with self._forward_pass(part), ExitStack() as idle:
            if part.is_idle:
                # Batch norm has no other samples to normalise by, and must not remember these.
                idle.enter_context(batch_norm.counting_samples(True))
                idle.enter_context(scratch_statistics(self.model))
            yield

    @contextmanager
    def _stage_backward(self, part: MicroBatch, last: bool, output: Tensor) -> Iterator[None]:
        self._data_parallel.expect_more_passes(not last)
        counts = part.share > 0 or part.is_idle
        with batch_norm.counting_samples(counts), self._backward_pass(output), self._split_logits():
            yield

    def _update(self, divisor: float) -> StepReport:
        self._data_parallel.take_gradients()
        self._placement.sum_partial_gradients(self._updater.pieces, self.hw.device)
        if not self._gradients_agree:
            whole = filter(self._placement.is_whole_in_tensor_group, self._updater.pieces)
            gradients = {piece.name: piece.master.grad for piece in whole}
            self._gradients_agree = check_gradients_agree(gradients, self._mesh, self._state)
        report = self._updater.update(divisor)
        self._publish()
        return report

    def _publish(self) -> None:
        self._data_parallel.publish()
