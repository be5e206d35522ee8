"""Sampling from a language model."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypedDict

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from accel.errors import ModelError, SettingsError
from accel.models.auto import library
from accel.models.auto.calling import TransformersDecoding
from accel.models.context import KeyValueCache
from accel.models.transformer import Transformer
from accel.plan.spelling import names_keywords


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as the keywords of `generate` and `stream`."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop_at_eos: bool
    cache: bool
    vocab_size: int | None


@dataclass(frozen=True)
class Sampling:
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


class Decoding(Protocol):
    """One batch's passage through a model."""

    vocab_size: int
    # The length of the longest input, if the model has a limit.
    window: int | None
    # The token for an empty prompt, and those that end a text.
    start: int | None
    stops: list[int]

    def next_logits(self, ids: Tensor, mask: Tensor | None, cached: bool) -> Tensor:
        """[B, V] for the token after `ids`. While `cached`, each call's `ids` extend the last call's."""


class _FamilyDecoding:
    def __init__(self, model: Transformer) -> None:
        config = model.config
        if config.task != "lm":
            raise ModelError(f"Only a model trained with --task lm generates text, and this is {config}.")
        self._model, self._cache = model, KeyValueCache()
        self.vocab_size = config.vocab_size
        self.window: int | None = config.max_positions
        self.start = config.eos_id if config.bos_id is None else config.bos_id
        self.stops = [] if config.eos_id is None else [config.eos_id]

    def next_logits(self, ids: Tensor, mask: Tensor | None, cached: bool) -> Tensor:
        unseen = ids[:, self._cache.length :] if cached else ids
        return self._model(unseen, mask, cache=self._cache if cached else None, last_only=True)[:, 0]


@names_keywords()
def generate(
    model: nn.Module, prompts: Sequence[Sequence[int]], **options: Unpack[SamplingOptions]
) -> list[list[int]]:
    """The new tokens of each prompt, up to and without the end of text.

    Args:
        model: A language model of one of accel's own families, or one of Transformers' causal ones.
        prompts: Each prompt's token ids. Their lengths may differ.
        options: `max_tokens` (100), `temperature` (1, and 0 is greedy), `top_k`, `top_p`, `seed`,
            `stop_at_eos` (True), `cache` (True), and `vocab_size`, from which on no id is sampled.

    Example:
        ```python
        first, second = accel.models.generate(model, [[464, 3139], [7454]], max_tokens=20, temperature=0)
        ```
    """
    decoding = _decoding(model)
    results: list[list[int]] = [[] for _ in prompts]
    for tokens in _steps(model, decoding, _checked(decoding, prompts), Sampling(**options)):
        for result, token in zip(results, tokens, strict=True):
            if token is not None:
                result.append(token)
    return results


@names_keywords()
def stream(model: nn.Module, prompt: Sequence[int], **options: Unpack[SamplingOptions]) -> Iterator[int]:
    """The new tokens of one prompt, each as soon as it is chosen. Bad input raises at once.

    Args:
        model: A language model of one of accel's own families, or one of Transformers' causal ones.
        prompt: The prompt's token ids.
        options: Those of `generate`.

    Example:
        ```python
        for token in accel.models.stream(model, [464, 3139], top_p=0.9, seed=1):
            print(token)
        ```
    """
    decoding = _decoding(model)
    steps = _steps(model, decoding, _checked(decoding, [prompt]), Sampling(**options))
    return (token for (token,) in steps if token is not None)


def _decoding(model: nn.Module) -> Decoding:
    if isinstance(model, Transformer):
        return _FamilyDecoding(model)
    if library.is_causal_lm(model):
        return TransformersDecoding(model)
    raise ModelError(
        f"Text comes from one of accel's or Transformers' causal language models, not {type(model).__name__}."
    )


def _checked(decoding: Decoding, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
    start = decoding.start
    try:
        rows = [[int(token) for token in prompt] for prompt in prompts]
    except (TypeError, ValueError) as error:
        raise ModelError("A prompt is a list of token numbers; generate takes a list of prompts.") from error
    for row in rows:
        if not row and start is None:
            raise ModelError("The prompt is empty and the model has no token to start from. Give a text.")
        if not row and start is not None:
            row.append(start)
        if not 0 <= min(row) <= max(row) < decoding.vocab_size:
            raise ModelError(
                f"The prompt has tokens outside the model's {decoding.vocab_size}. Use its own tokenizer."
            )
    return rows


def _steps(
    model: nn.Module, decoding: Decoding, prompts: list[list[int]], sampling: Sampling
) -> Iterator[list[int | None]]:
    """Each step's token for every row; None for a row that has ended."""
    if not prompts:
        return
    window = decoding.window or sys.maxsize
    prompts = [prompt[-window:] for prompt in prompts]
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    keep = torch.arange(longest) >= torch.tensor([[longest - len(prompt)] for prompt in prompts])
    # Tokens are drawn on the host, so that a seed gives the same text on every backend.
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    stops, cached = decoding.stops if sampling.stop_at_eos else [], sampling.cache
    ended = [False] * len(prompts)

    for _ in range(sampling.max_tokens):
        chosen = sampling.choose(_next_logits(model, decoding, ids, keep, cached), generator)
        tokens = chosen.tolist()
        ended = [has_ended or token in stops for has_ended, token in zip(ended, tokens, strict=True)]
        if all(ended):
            return
        yield [None if has_ended else token for has_ended, token in zip(ended, tokens, strict=True)]
        ids = torch.cat([ids, chosen[:, None]], dim=1)
        keep = torch.cat([keep, keep.new_ones(len(keep), 1)], dim=1)
        if ids.shape[1] > window:
            # Every position shifts from here on, so cached keys are of no more use.
            ids, keep, cached = ids[:, 1:], keep[:, 1:], False


@torch.no_grad()
def _next_logits(model: nn.Module, decoding: Decoding, ids: Tensor, keep: Tensor, cached: bool) -> Tensor:
    device = next(model.parameters()).device
    mask = None if bool(keep.all()) else keep.to(device)
    was_training = model.training
    if was_training:
        model.eval()
    try:
        return decoding.next_logits(ids.to(device), mask, cached).float().cpu()
    finally:
        if was_training:
            model.train()
