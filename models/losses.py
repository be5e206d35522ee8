"""Losses and metrics of the heads that read one vector a row."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from accel.models.context import check_shape
from accel.ops import IGNORED


class Term(NamedTuple):
    """Sums over the items that have a label, and how many those are."""

    loss: Tensor
    metrics: dict[str, Tensor]
    items: Tensor

    def means(self) -> dict[str, Tensor]:
        count = self.items.clamp(min=1)
        return {name: total / count for name, total in {"loss": self.loss, **self.metrics}.items()}


def classification(logits: Tensor, labels: Tensor, metric: str | None) -> Term:
    """With two classes this is binary cross-entropy on the difference of the two logits."""
    check_shape("class labels", labels, len(logits))
    loss = F.cross_entropy(logits.float(), labels.long(), reduction="sum")
    metrics = {metric: (logits.argmax(-1) == labels).float().sum()} if metric else {}
    return Term(loss, metrics, (labels != IGNORED).sum())


def regression(predictions: Tensor, scores: Tensor, metric: str | None) -> Term:
    """Squared error of [B, 1] predictions. A score of NaN means that the row has none."""
    check_shape("scores", scores, len(predictions))
    absent = scores.isnan()
    errors = (predictions.float().squeeze(-1) - scores.float().masked_fill(absent, 0)).masked_fill(absent, 0)
    return Term(errors.square().sum(), {metric: errors.abs().sum()} if metric else {}, (~absent).sum())


def row_loss(task: str, outputs: Tensor, labels: Tensor, training: bool) -> dict[str, Tensor]:
    """The result of a model whose one task is "classify" or "regress"."""
    if task == "classify":
        return classification(outputs, labels, None if training else "accuracy").means()
    return regression(outputs, labels, None if training else "mae").means()
