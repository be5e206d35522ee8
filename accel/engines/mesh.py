"""Data × pipeline × tensor parallelism on one mesh. Tensor groups are neighbouring ranks."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from accel.checkpoint.region import Region, even_share
from accel.engines.base import LossFunction
from accel.engines.optimizers.updater import StepReport
from accel.engines.pipeline import Pipeline
from accel.engines.single import SingleEngine
from accel.engines.step import metrics
from accel.engines.step.micro_batches import MicroBatch
from accel.parallel import all_reduce
from accel.parallel.dtensors import is_sharded, local_gradient, local_region, local_tensor
from accel.parallel.pieces import Piece, flat_part
from accel.parallel.tensor import TensorParallel
from accel.plan.layout import stage_blocks


class MeshEngine(SingleEngine):
    _sharded = True

    def _place(self) -> list[Piece]:
        settings, model = self.plan.settings, self._source.model
        sizes = (self.plan.data_parallel, settings.pipeline, settings.tensor_parallel)
        self._mesh = init_device_mesh(
            self.hw.device_type, sizes, mesh_dim_names=("data", "pipeline", "tensor")
        )
        self._stage, self._tensor_rank = (self._mesh.get_local_rank(axis) for axis in ("pipeline", "tensor"))
        self._shards_state = bool(settings.zero) and self.plan.data_parallel > 1
        self._tensor = TensorParallel(self._source, self._mesh["tensor"]) if sizes[2] > 1 else None

        architecture = self._source.shape.architecture
        assert architecture is not None
        blocks = stage_blocks(architecture, settings.pipeline)[self._stage]
        names = self._build_stage(model, blocks)
        self._pipeline = (
            Pipeline(model, blocks, self._mesh["pipeline"], self.hw.device) if sizes[1] > 1 else None
        )
        self._ends = self._group_of_ends() if self._pipeline else None
        return [self._piece(name, master) for name, master in self._take_masters(names).items()]

    def _make_trainable(self, names: list[str]) -> list[Piece]:
        raise self._cannot_unfreeze(names, "a split model lays out its optimizer state once")

    def _build_stage(self, model: Any, blocks: range) -> list[str]:
        """Make only this rank's weights, one block whole at a time. Returns their names."""
        source = self._source
        heads = [child for child in model.children() if child not in (model.embedding, model.blocks)]
        ends: list[nn.Module] = [model.embedding] * (blocks.start == 0) + heads * (
            blocks.stop == len(model.blocks)
        )
        own_blocks = [model.blocks[number] for number in blocks]
        names = source.names_in([*ends, *own_blocks])
        tied = set(source.names_in([model.embedding])) & set(source.names_in(heads))
        self._tied = [name for name in names if name in tied] if self.plan.settings.pipeline > 1 else []
        for name in source.shapes.keys() - names:
            source.assign(name, torch.empty(source.shapes[name], device="meta"))
        source.move_buffers(self.hw.device)
        source.materialize(source.names_in(ends), self.hw.device)
        if self._tensor:
            self._tensor.split_ends(ends)
        for block in own_blocks:
            source.materialize(source.names_in([block]), self.hw.device, in_place=not self._tensor)
            if self._tensor:
                self._tensor.split_block(block)
        return names

    def _group_of_ends(self) -> Any:
        """This pipeline's first and last stage, which each hold a copy of a tied matrix."""
        pairs = self._mesh.mesh[:, [0, -1]].transpose(1, 2).reshape(-1, 2).tolist()
        return dist.new_subgroups_by_enumeration(pairs)[0]

    def _piece(self, name: str, values: Tensor) -> Piece:
        trainable = self._source[name].requires_grad
        region, master = local_region(values), local_tensor(values).detach()
        primary = (is_sharded(values) or self._tensor_rank == 0) and (
            name not in self._tied or self._stage == 0
        )
        if self._shards_state and trainable:
            start, stop = self._data_share(master)
            region = Region(region.start + start, region.start + stop, region.columns)
            master = flat_part(master.view(-1)[start:stop], master.dim())
            master = master.clone() if values is not self._source[name] else master
        else:
            primary = primary and self._data_rank == 0
        return Piece(name, self._source.shapes[name], region, master, trainable, primary)

    def _data_share(self, tensor: Tensor) -> tuple[int, int]:
        return even_share(tensor.numel(), self.plan.data_parallel, self._data_rank)

    def _sharded_loss(self) -> AbstractContextManager[None]:
        return self._tensor.sharded_loss() if self._tensor else nullcontext()

    def _backward(self, loss: Tensor, last: bool) -> None:
        with self._sharded_loss():
            loss.backward()

    def _train(self, parts: list[MicroBatch], loss_fn: LossFunction) -> Tensor:
        terms = [torch.zeros((), device=self.hw.device)]

        def finish(part: MicroBatch, result: Any) -> Tensor:
            loss = metrics.loss_of(result)
            terms.append(loss.detach() * part.share)
            return self._scaled(loss, part.share * self.plan.data_parallel)

        with self._sharded_loss():
            if self._pipeline:
                # A stage's backward passes and its waits for the others cannot be told apart.
                start, forward_before = time.perf_counter(), self.timers["forward"]
                self._pipeline.run(parts, lambda part: self._forward(part, loss_fn), finish)
                in_forward = self.timers["forward"] - forward_before
                self.timers["backward"] += time.perf_counter() - start - in_forward
            else:
                terms.append(super()._train(parts, loss_fn))
        return torch.stack(terms).sum() if self._tensor_rank == 0 else terms[0]

    def _evaluate(
        self, parts: list[MicroBatch], loss_fn: LossFunction
    ) -> list[tuple[float, dict[str, float]]]:
        results = []

        def finish(part: MicroBatch, result: Any) -> Tensor:
            results.append((part.share, metrics.numbers_of(result)))
            return metrics.loss_of(result)

        with self._sharded_loss():
            if self._pipeline:
                self._pipeline.run(parts, lambda part: self._forward(part, loss_fn), finish)
            else:
                results = super()._evaluate(parts, loss_fn)
        return results if self._tensor_rank == 0 else []

    def _update(self, divisor: float) -> StepReport:
        grads = {}
        for piece in self._updater.pieces:
            parameter = self._source[piece.name]
            grads[piece.name] = local_gradient(parameter).float()
            parameter.grad = None
            if piece.name in self._tied:
                dist.all_reduce(grads[piece.name], group=self._ends)
        if self.plan.data_parallel > 1:
            all_reduce.average(
                list(grads.values()), self._mesh.get_group("data"), self.plan.settings.bucket_mb
            )
        for piece in self._updater.pieces:
            grad = grads.pop(piece.name)
            if self._shards_state:
                grad = grad.view(-1)[slice(*self._data_share(grad))].view(piece.master.shape)
            piece.master.grad = grad
        report = self._updater.update(divisor)
        self._publish()
        return report

    @torch.no_grad()
    def _publish(self) -> None:
        for piece in self._updater.pieces:
            weights, master = local_tensor(self._source[piece.name]), piece.master
            if self._shards_state:
                size = -(-weights.numel() // self.plan.data_parallel)
                gathered = weights.new_empty(size * self.plan.data_parallel)
                own = F.pad(master.view(-1).to(weights.dtype), (0, size - master.numel()))
                dist.all_gather(list(gathered.split(size)), own, group=self._mesh.get_group("data"))
                weights.view(-1).copy_(gathered[: weights.numel()])
            elif weights.dtype != master.dtype:
                weights.copy_(master)
