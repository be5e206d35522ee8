"""Tokenising conversations, with a mark on each token that the assistant writes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from accel.errors import DataError
from accel.launchers.data.cache import Metadata, cached
from accel.launchers.data.conversations import LAYOUTS, OPTIONAL, conversation_of
from accel.launchers.data.corpus import Pass, append_ids, notes_on
from accel.launchers.data.tables import place_in, read_records
from accel.launchers.data.template import ChatTemplate, Span
from accel.launchers.data.token_files import Tokens
from accel.launchers.data.tokenizer import Tokenizer
from accel.textfiles import TextFile

NOTHING = 2**62  # in `first_trained`, for a conversation with no token to train on
_BATCH_ROWS = 64


@dataclass(frozen=True)
class Chats:
    tokens: Tokens
    trained: Tokens  # 1 or 0 for each token
    bounds: np.ndarray  # of the rows, in `tokens`
    first_trained: np.ndarray  # within each row
    rows_in_files: list[int]
    digest: str
    notes: list[str]


def tokenise_chats(paths: list[Path], tokenizer: Tokenizer, template: ChatTemplate, column: str) -> Chats:
    """`column` names the list of messages, where it has none of the usual names."""
    layouts = LAYOUTS if column == "text" else ((column,),)

    def rendered(reading: Pass, file: TextFile) -> Iterator[tuple[str, list[Span]]]:
        for line, record in reading.watch(file, read_records(file, layouts, OPTIONAL)):
            try:
                chat = conversation_of(record, layouts)
                # Hash the messages and not the rendered text, which may contain today's date.
                reading.digest.update(json.dumps(vars(chat), sort_keys=True, default=str).encode())
                yield (
                    template.with_turns(chat.messages, chat.tools, chat.trained) if chat.trained else ("", [])
                )
            except DataError as error:
                raise DataError(f"{place_in(file.path)} {line}: {error}") from None

    def build(folder: Path) -> Metadata:
        reading, counts = Pass("tokenising", paths), []
        reading.digest.update(str(tokenizer.chat_template).encode())
        with (
            reading.bar,
            open(folder / "tokens.bin", "wb") as tokens,
            open(folder / "trained.bin", "wb") as marks,
            open(folder / "rows.bin", "wb") as rows,
        ):
            for file in reading.files:
                counts.append(0)
                chats = rendered(reading, file)
                while batch := list(islice(chats, _BATCH_ROWS)):
                    counts[-1] += len(batch)
                    for ids, trained in _encode(template, batch, file.path):
                        append_ids(tokens, ids.astype(tokenizer.dtype))
                        append_ids(marks, trained)
                        first = trained.argmax() if trained.any() else NOTHING
                        rows.write(np.array([len(ids), first], "<i8").data)
        return {**reading.metadata(), "counts": counts}

    files, metadata = cached(
        paths, ["chats", tokenizer.fingerprint(), tokenizer.chat_template, column], build
    )
    lengths, first_trained = np.frombuffer(files["rows.bin"], "<i8").reshape(-1, 2).T
    return Chats(
        Tokens.join(np.frombuffer(files["tokens.bin"], tokenizer.dtype)),
        Tokens.join(np.frombuffer(files["trained.bin"], "u1")),
        np.concatenate([[0], np.cumsum(lengths)]),
        first_trained,
        metadata["counts"],
        metadata["digest"],
        notes_on(paths, metadata),
    )


def _encode(
    template: ChatTemplate, batch: list[tuple[str, list[Span]]], path: Path
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    try:
        # The template writes its own start token, if it wants one.
        encodings = template.inner.encode_batch([text for text, _ in batch], add_special_tokens=False)
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path}: the tokenizer cannot read this text ({error}). Use another.") from None
    for encoding, (_, spans) in zip(encodings, batch, strict=True):
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), np.uint8)
        for start, end in spans:
            trained |= (starts < end) & (ends > start)
        trained[:1] = 0  # Nothing comes before it to predict it from.
        yield np.array(encoding.ids, np.int64), trained
