"""What the vendors' attention kernels compute, on the host in fp32, over [batch, heads, length, width]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from accel.simulators.operators import Driver


@dataclass(frozen=True)
class Attention:
    """One call. The backward pass repeats it, with the same seed for dropout."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    # Added to the scaled scores. A query whose scores are all -inf gives zeros.
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: int = 0

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each query's sum of exponentials."""
        weights, log_sum = self._weights()
        return ((weights * self._kept(weights)) @ self._per_query_head(self.v)).to(self.q.dtype), log_sum

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of q, k, v and, in fp32, the scores."""
        weights, grad = self._weights()[0], grad.float()
        kept = self._kept(weights)
        by_weight = grad @ self._per_query_head(self.v).mT * kept
        by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
        by_q = by_score @ self._per_query_head(self.k) * self._scale
        by_k = self._per_key_head(by_score.mT @ self.q.float() * self._scale, self.k)
        return by_q.to(self.q.dtype), by_k, self._per_key_head((weights * kept).mT @ grad, self.v), by_score

    @property
    def _scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _weights(self) -> tuple[Tensor, Tensor]:
        scores = self.q.float() @ self._per_query_head(self.k).mT * self._scale
        if self.bias is not None:
            scores = scores + self.bias
        blind = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0), scores.logsumexp(-1)

    def _kept(self, weights: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        kept = dropout_mask(weights.shape, self.dropout, self.seed)
        return kept / (1 - self.dropout) if self.dropout < 1 else 0.0

    def _per_query_head(self, shared: Tensor) -> Tensor:
        group = self.q.shape[1] // shared.shape[1]
        return shared.float() if group == 1 else shared.float().repeat_interleave(group, 1)

    @staticmethod
    def _per_key_head(gradient: Tensor, like: Tensor) -> Tensor:
        return gradient.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)


def dropout_seed(driver: Driver) -> int:
    """A rehearsal replaces this, to draw the same on every backend."""
    return driver.next_seed(None, "attention")


def dropout_mask(shape: torch.Size, dropout: float, seed: int) -> Tensor:
    """True where a value is kept."""
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") >= dropout


def distance_ahead(q_len: int, k_len: int, bottom_right: bool) -> Tensor:
    """How far each key lies past each query, with the first or the last of both aligned."""
    queries = torch.arange(q_len, device="cpu")[:, None] + (k_len - q_len if bottom_right else 0)
    return torch.arange(k_len, device="cpu") - queries


def hide(hidden: Tensor, bias: Tensor | None = None, value: float = -torch.inf) -> Tensor:
    return torch.where(hidden, value, 0.0 if bias is None else bias.float())
