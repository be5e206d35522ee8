"""BERT's pre-training: masked tokens, alone or with next-sentence prediction."""

import math
from collections.abc import Iterator

import numpy as np

from accel.launchers.data.dataset import Dataset
from accel.launchers.data.tokenizer import Tokenizer
from accel.launchers.tasks.base import IGNORE, Arrays, Batch, Numbers, Task, Watch, frame, perplexity
from accel.launchers.tasks.randomness import below, uniform
from accel.launchers.tasks.windows import Windows
from accel.plan.shape import MASKED_SHARE

_SENTENCE_ENDS = (".", "!", "?", "\n", "。", "！", "？")


def most_masked(seq_len: int) -> int:
    return math.ceil(MASKED_SHARE * seq_len)


class Masker:
    """Chooses 15% of a row's ordinary tokens; of those, 80% become [MASK], 10% another token, 10% stay."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.mask_id = tokenizer.special["mask"]
        self.is_ordinary = np.ones(tokenizer.vocab_size, bool)
        self.is_ordinary[[token for role, token in tokenizer.special.items() if role != "unk"]] = False
        self.ordinary = np.flatnonzero(self.is_ordinary)

    def __call__(self, rows: Arrays, seed: int, numbers: np.ndarray) -> Arrays:
        ids = rows["input_ids"]
        where = numbers[:, None], np.arange(ids.shape[1])
        eligible = self.is_ordinary[ids] & (rows["attention_mask"] == 1)
        wanted = np.maximum(1, np.rint(MASKED_SHARE * eligible.sum(1))).astype(np.int64)
        draws = np.where(eligible, uniform(seed, "choose", *where), 2)
        chosen = eligible & (draws <= np.take_along_axis(np.sort(draws), wanted[:, None] - 1, 1))
        row, column = np.nonzero(chosen)
        fate = uniform(seed, "fate", numbers[row], column)
        others = self.ordinary[below(len(self.ordinary), seed, "other", numbers[row], column)]
        masked = ids.copy()
        masked[chosen] = np.where(fate < 0.8, self.mask_id, np.where(fate < 0.9, others, ids[chosen]))
        positions = np.full((len(ids), most_masked(ids.shape[1])), -1, np.int64)
        positions[row, chosen.cumsum(1)[chosen] - 1] = column
        return rows | {
            "input_ids": masked,
            "labels": np.where(chosen, ids, IGNORE),
            "masked_positions": positions,
        }


class MaskedTokens(Task):
    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        self.windows = Windows(data, self._room(2), seed)
        self.masker = Masker(data.tokenizer)

    def size(self, part: str) -> int:
        return self.windows.count(part)

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        starts, lengths = self.windows.spans(part, numbers)
        body = self.data.text[part].take(starts[:, None] + np.arange(self.windows.length))
        special = self.data.tokenizer.special
        rows = frame(body, lengths, [special["cls"]], [special["sep"]], self.data.tokenizer.pad_id)
        return self.masker(rows, self._seed_of(part), numbers)

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORE).sum())

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}


class SeveralTerms(Task):
    """A loss that is a sum of means over different items. Per-row weights make it one mean over rows."""

    def _term_counts(self, rows: Arrays) -> list[int]:
        return [int((rows[name] != IGNORE).sum()) for name in ("labels", "next_sentence")]

    def _weigh(self, rows: Arrays) -> Arrays:
        return _with_weights(rows, len(rows["input_ids"]), np.array(self._term_counts(rows)))

    def _in_batches(self, part: str, numbers: Numbers, rows: int, watch: Watch) -> Iterator[Arrays]:
        # Counted over all the rows, so the figures do not depend on the batch size.
        first_pass = super()._in_batches(part, numbers, 256, lambda done: watch(0))
        counts = np.asarray(sum(np.array(self._term_counts(batch)) for batch in first_pass))
        for batch in super()._in_batches(part, numbers, rows, watch):
            yield _with_weights(batch, len(numbers), counts)

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["mlm_loss"])}


class Pretrain(SeveralTerms):
    """[CLS] A [SEP] B [SEP]: a window cut at a sentence end, with B from elsewhere half of the time."""

    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        tokenizer = data.tokenizer
        self.windows = Windows(data, self._room(3, least=2), seed, shortest=2)
        self.masker = Masker(tokenizer)
        self.ends_sentence = np.array(
            [tokenizer.decode([token]).endswith(_SENTENCE_ENDS) for token in range(tokenizer.vocab_size)]
        )

    def size(self, part: str) -> int:
        return self.windows.count(part)

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        text, seed, special = self.data.text[part], self._seed_of(part), self.data.tokenizer.special
        starts, lengths = self.windows.spans(part, numbers)
        columns = np.arange(self.windows.length + 1)

        # Any sentence end outranks any other place, and B keeps at least one token.
        rank = self.ends_sentence[text.take(starts[:, None] + columns)] + uniform(
            seed, "cut", numbers[:, None], columns
        )
        first_length = np.where(columns < lengths[:, None] - 1, rank, -1).argmax(1)[:, None] + 1
        follows = starts[:, None] + first_length

        elsewhere = below(len(text), seed, "elsewhere", numbers)[:, None]
        elsewhere += self.ends_sentence[text.take(elsewhere + columns)].argmax(1)[:, None] + 1
        second = np.where(uniform(seed, "swap", numbers)[:, None] < 0.5, elsewhere % len(text), follows)

        body = text.take(
            np.where(columns < first_length, starts[:, None], second - first_length - 1) + columns
        )
        body[columns == first_length] = special["sep"]
        rows = frame(body, lengths + 1, [special["cls"]], [special["sep"]], self.data.tokenizer.pad_id)
        rows["token_type_ids"] = (np.arange(self.seq_len) > first_length + 1) * rows["attention_mask"]
        rows["next_sentence"] = (second != follows)[:, 0].astype(np.int64)
        return self.masker(rows, seed, numbers)


def _with_weights(rows: Arrays, total_rows: int, counts: np.ndarray) -> Arrays:
    weights = np.where(counts > 0, total_rows / np.maximum(counts, 1), 0).astype(np.float32)
    return rows | {"weights": np.tile(weights, (len(rows["input_ids"]), 1))}
