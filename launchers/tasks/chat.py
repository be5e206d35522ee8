"""Predict the assistant's turns of conversations."""

from itertools import groupby

import numpy as np

from accel.errors import DataError
from accel.launchers.data.chats import NOTHING
from accel.launchers.data.dataset import Dataset, Rows
from accel.launchers.tasks.base import IGNORE, WIDTH_STEP, Arrays, Batch, Task, frame, perplexity
from accel.launchers.tasks.randomness import shuffled

_SHOWN_CHARACTERS = 400  # of each stretch of the sample


class Chat(Task):
    def __init__(self, data: Dataset, seq_len: int, seed: int) -> None:
        super().__init__(data, seq_len, seed)
        # The last token is only a label, so a row holds one more than --seq-len.
        self.parts = {part: rows.where(rows.targets <= seq_len) for part, rows in data.chats.items()}
        firsts = np.concatenate([rows.targets for rows in data.chats.values()])
        cut = sum(np.count_nonzero(rows.lengths > seq_len + 1) for rows in self.parts.values())
        silent = np.count_nonzero(firsts == NOTHING)
        late = np.count_nonzero(firsts > seq_len) - silent
        left_out = (
            f"{silent:,} with no question or no reply, and {late:,} whose first reply starts after "
            f"--seq-len {seq_len}"
        )
        if not len(self.parts["train"]):
            raise DataError(
                f"No training row of {data.name} has anything to learn. There are {left_out}. "
                "Give conversations with an assistant's turn, or raise --seq-len."
            )
        fate = f" and are left out: {left_out}" if silent + late else ""
        self.notes += [
            f"A sample, with the trained parts in «»:\n{self._sample(self.parts['train'])}",
            f"Of {len(firsts):,} conversations, {cut:,} are cut to --seq-len {seq_len}, and "
            f"{silent + late:,} have nothing to learn{fate}.",
        ]

    def size(self, part: str) -> int:
        return len(self.parts[part])

    def rows(self, part: str, numbers: np.ndarray) -> Arrays:
        assert self.data.trained is not None
        table = self.parts[part]
        chosen = shuffled(numbers, len(table), self.seed) if part == "train" else numbers
        lengths = np.minimum(table.lengths[chosen] - 1, self.seq_len)
        width = min(self.seq_len, -(-lengths.max() // WIDTH_STEP) * WIDTH_STEP)
        places = table.starts[chosen, None] + np.arange(width + 1)
        ids = table.tokens.take(places)
        rows = frame(ids[:, :-1], lengths, (), (), self.data.tokenizer.pad_id)
        # By place and not by id: the end-of-turn token is often the padding token too.
        counted = self.data.trained.take(places[:, 1:]) & rows["attention_mask"]
        return rows | {"labels": np.where(counted, ids[:, 1:], IGNORE)}

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORE).sum())

    def figures(self, part: str, means: dict[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(means["loss"])}

    def _sample(self, table: Rows) -> str:
        assert self.data.trained is not None
        places = table.starts[0] + np.arange(min(table.lengths[0], self.seq_len + 1))
        tokens = zip(self.data.trained.take(places), table.tokens.take(places).tolist(), strict=True)
        decoder, shown, half = self.data.tokenizer.portable(), "", _SHOWN_CHARACTERS // 2
        for trained, stretch in groupby(tokens, key=lambda pair: pair[0]):
            text = decoder.decode([token for _, token in stretch], skip_special_tokens=False)
            text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
            shown += f"«{text}»" if trained else text
        return shown.rstrip()
