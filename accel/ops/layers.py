"""Linear layers whose products a backend may take over."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.ops.split_loss import is_distributed, replicated, split_cross_entropy


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class VocabularyHead(Linear):
    """Given targets it returns their mean loss, which needs no whole matrix of logits."""

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        if is_distributed(self.weight):
            return self._split_forward(self.weight, hidden, targets)
        if targets is None:
            return super().forward(hidden)
        return ops.linear_cross_entropy(hidden, self.weight, self.bias, targets)

    def _split_forward(self, weight: Any, hidden: Tensor, targets: Tensor | None) -> Tensor:
        """Under tensor parallelism. The logits stay split by token, as a DTensor."""
        if targets is None:
            return F.linear(replicated(hidden, weight.device_mesh), weight, self.bias)
        return split_cross_entropy(hidden, weight, self.bias, targets)
