"""Sampling from a language model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accel.errors import ModelError, SettingsError
from accel.models.context import KeyValueCache
from accel.models.transformer import Transformer


@dataclass(frozen=True)
class Sampling:
    """The keywords of `generate` and `stream`."""

    max_tokens: int = 100
    # 0 is greedy.
    temperature: float = 1.0
    # None or 0 keeps every token.
    top_k: int | None = None
    top_p: float | None = None
    # None draws a new seed.
    seed: int | None = None
    stop_at_eos: bool = True
    cache: bool = True
    # Ids from here on are never sampled: a model's table is often padded past its tokenizer's.
    vocab_size: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 0:
            raise SettingsError(f"--max-tokens is 0 or more, not {self.max_tokens}.")
        if not 0 <= self.temperature < math.inf:
            raise SettingsError(
                f"--temperature is 0 (greedy) or a finite number above, not {self.temperature}."
            )
        if self.top_k is not None and self.top_k < 0:
            raise SettingsError(f"--top-k is a number of tokens, or 0 for all, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise SettingsError(f"--top-p is above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise SettingsError(f"--seed is from 0 to 2**64 - 1, not {self.seed}.")

    def choose(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """One token for each row of host `logits` [B, V]."""
        logits = logits[:, : self.vocab_size]
        best = logits.amax(-1, keepdim=True)
        if not bool(best.isfinite().all()):
            raise ModelError(
                "The model's logits are not finite, so its training diverged. Use an earlier checkpoint."
            )
        if self.temperature == 0:
            return logits.argmax(-1)
        scores = (logits - best) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        top_p = self.top_p or 1
        if not self.top_k and top_p == 1:
            return torch.multinomial(scores.softmax(-1), 1, generator=generator).squeeze(1)
        scores, tokens = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        shares = scores.softmax(-1)
        if top_p < 1:
            is_beyond = shares.cumsum(-1) - shares >= top_p
            is_beyond[:, 0] = False
            shares = shares.masked_fill(is_beyond, 0)
        return tokens.gather(1, torch.multinomial(shares, 1, generator=generator)).squeeze(1)


def generate(model: Transformer, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
    """The new tokens of each prompt, up to and without the end of text. `options` are `Sampling`'s."""
    results: list[list[int]] = [[] for _ in prompts]
    for tokens in _steps(model, _checked(model, prompts), Sampling(**options)):
        for result, token in zip(results, tokens, strict=True):
            if token is not None:
                result.append(token)
    return results


def stream(model: Transformer, prompt: Sequence[int], **options: Any) -> Iterator[int]:
    """The new tokens of one prompt, each as soon as it is chosen. Bad input raises at once."""
    steps = _steps(model, _checked(model, [prompt]), Sampling(**options))
    return (token for (token,) in steps if token is not None)


def _checked(model: Transformer, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    config = model.config
    if config.task != "lm":
        raise ModelError(f"Only a model trained with --task lm generates text, and this is {config}.")
    start = config.eos_id if config.bos_id is None else config.bos_id
    try:
        rows = [[int(token) for token in prompt] for prompt in prompts]
    except (TypeError, ValueError) as error:
        raise ModelError("A prompt is a list of token numbers; generate takes a list of prompts.") from error
    for row in rows:
        if not row and start is None:
            raise ModelError("The prompt is empty and the model has no token to start from. Give a text.")
        if not row and start is not None:
            row.append(start)
        if not 0 <= min(row) <= max(row) < config.vocab_size:
            raise ModelError(
                f"The prompt has tokens outside the model's {config.vocab_size}. Use its own tokenizer."
            )
    return rows


def _steps(model: Transformer, prompts: list[list[int]], sampling: Sampling) -> Iterator[list[int | None]]:
    """Each step's token for every row; None for a row that has ended."""
    if not prompts:
        return
    window = model.config.max_positions
    prompts = [prompt[-window:] for prompt in prompts]
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    keep = torch.arange(longest) >= torch.tensor([[longest - len(prompt)] for prompt in prompts])
    # Tokens are drawn on the host, so that a seed gives the same text on every backend.
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    stop = model.config.eos_id if sampling.stop_at_eos else None
    cache = KeyValueCache() if sampling.cache else None
    ended = [False] * len(prompts)

    for _ in range(sampling.max_tokens):
        chosen = sampling.choose(_next_logits(model, ids, keep, cache), generator)
        tokens = chosen.tolist()
        ended = [has_ended or token == stop for has_ended, token in zip(ended, tokens, strict=True)]
        if all(ended):
            return
        yield [None if has_ended else token for has_ended, token in zip(ended, tokens, strict=True)]
        ids = torch.cat([ids, chosen[:, None]], dim=1)
        keep = torch.cat([keep, keep.new_ones(len(keep), 1)], dim=1)
        if ids.shape[1] > window:
            # Every position shifts from here on, so cached keys are of no more use.
            ids, keep, cache = ids[:, 1:], keep[:, 1:], None


@torch.no_grad()
def _next_logits(model: Transformer, ids: Tensor, keep: Tensor, cache: KeyValueCache | None) -> Tensor:
    device = next(model.parameters()).device
    mask = None if bool(keep.all()) else keep.to(device)
    unseen = ids[:, cache.length :] if cache else ids
    was_training = model.training
    if was_training:
        model.eval()
    try:
        return model(unseen.to(device), mask, cache=cache, last_only=True)[:, 0].float().cpu()
    finally:
        if was_training:
            model.train()
