"""Linear layers whose matmuls a backend may take over."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from accel import ops
from accel.ops.split_loss import is_distributed, replicated, split_cross_entropy


class Linear(nn.Linear):
    """`nn.Linear`, with the same arguments, through the backend's kernel where it has one.

    Example:
        ```python
        layer = accel.ops.Linear(512, 2048)
        ```
    """

    def forward(self, x: Tensor) -> Tensor:
        """`x` times the transposed weight, plus the bias."""
        return ops.linear(x, self.weight, self.bias)


class VocabularyHead(Linear):
    """A linear layer to the vocabulary. Given targets it returns their mean loss, without whole logits.

    It takes the arguments of `nn.Linear`.

    Example:
        ```python
        head = accel.ops.VocabularyHead(512, 32000, bias=False)
        loss = head(hidden.flatten(0, 1), labels.flatten())
        ```
    """

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits, or the mean loss of `hidden` [N, H] over the `targets` [N] that are not `IGNORED`."""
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
