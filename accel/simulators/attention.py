"""What the vendors' attention kernels compute, on the host in fp32, over [batch, heads, length, width]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from accel.simulators.operators import Driver
from accel.simulators.rules import broken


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


@dataclass(frozen=True)
class PackedAttention:
    """One call over [tokens, heads, width], which holds several sequences end to end."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_lengths: list[int]
    k_lengths: list[int]
    scale: float | None
    # The bias of a sequence with so many queries and keys.
    bias: Callable[[int, int], Tensor | None]
    dropout: float = 0.0
    seed: int = 0

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the logarithm of each query's sum of exponentials as [heads, tokens]."""
        outputs, log_sums = zip(*(call.forward() for call in self._calls()), strict=True)
        return _joined(outputs), torch.cat(log_sums, 2)[0]

    def backward(self, grad: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k and v."""
        pairs = zip(self._calls(), _sequences(grad, self.q_lengths), strict=True)
        return tuple(map(_joined, zip(*(call.backward(part)[:3] for call, part in pairs), strict=True)))

    def _calls(self) -> Iterator[Attention]:
        keys, values = (_sequences(part, self.k_lengths) for part in (self.k, self.v))
        for number, (q, k, v) in enumerate(
            zip(_sequences(self.q, self.q_lengths), keys, values, strict=True)
        ):
            bias = self.bias(q.shape[2], k.shape[2])
            yield Attention(q, k, v, self.scale, bias, self.dropout, self.seed + number)


def _sequences(tokens: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    return tokens.transpose(0, 1)[None].split(lengths, 2)


def _joined(sequences: Sequence[Tensor]) -> Tensor:
    return torch.cat([sequence[0].transpose(0, 1) for sequence in sequences])


def lengths_from(ends: Sequence[int], tokens: int, name: str) -> list[int]:
    """The lengths whose running totals are `ends`. With wrong ones a card reads arbitrary memory."""
    lengths = [end - start for start, end in pairwise([0, *ends])]
    if not lengths or min(lengths) < 0 or ends[-1] != tokens:
        raise broken(
            "attention",
            f"{name} must be the running totals of the sequences' lengths, ending at the {tokens} tokens, "
            f"not {list(ends[:8])}{' and so on' if ends[8:] else ''}.",
        )
    return lengths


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
