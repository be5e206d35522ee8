"""Linear layers whose products a backend may take over."""

from torch import Tensor, nn

from accel import ops


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class VocabularyHead(Linear):
    """Given targets it returns their mean loss, which needs no whole matrix of logits."""

    def forward(self, hidden: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return super().forward(hidden)
        return ops.linear_cross_entropy(hidden, self.weight, self.bias, targets)
