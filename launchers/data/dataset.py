"""From the settings to a tokenizer and the three parts of the data."""

import hashlib
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from accel.errors import DataError
from accel.launchers.data.chats import tokenise_chats
from accel.launchers.data.choices import all_files, choose_tokenizer, select_files
from accel.launchers.data.corpus import Tokenised, tokenise_rows, tokenise_text
from accel.launchers.data.formats import is_token_file
from accel.launchers.data.labels import class_ids
from accel.launchers.data.sources import describe
from accel.launchers.data.splits import PARTS, Files
from accel.launchers.data.template import ChatTemplate
from accel.launchers.data.token_files import Tokens, open_token_files
from accel.launchers.data.tokenizer import Tokenizer
from accel.plan.settings import Settings

_Sized = TypeVar("_Sized", bound=Sized)


@dataclass(frozen=True)
class Rows:
    """Labelled texts: row i is `lengths[i]` of `tokens`, from `starts[i]`."""

    tokens: Tokens
    starts: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def part(self, span: range) -> "Rows":
        return self.where(slice(span.start, span.stop))

    def where(self, rows: slice | np.ndarray) -> "Rows":
        return Rows(self.tokens, self.starts[rows], self.lengths[rows], self.targets[rows])


@dataclass
class Dataset:
    """`text`, `classes`, `scores` and `chats` each map a part's name to that part, or are empty."""

    task: str
    name: str
    tokenizer: Tokenizer
    notes: list[str]
    text: dict[str, Tokens] = field(default_factory=dict)
    classes: dict[str, Rows] = field(default_factory=dict)
    scores: dict[str, Rows] = field(default_factory=dict)
    # A conversation's target is the position of its first trained token, and `trained` marks them all.
    chats: dict[str, Rows] = field(default_factory=dict)
    trained: Tokens | None = None
    end_of_turn: int | None = None
    labels: tuple[str, ...] | None = None
    identity: dict[str, Any] = field(default_factory=dict)

    @property
    def summary(self) -> str:
        vocabulary = f"tokenizer {self.tokenizer.name} ({self.tokenizer.vocab_size:,} tokens)"
        return f"{self.name}: {_sizes(self)} (train / valid / test), {vocabulary}"


def load_data(settings: Settings, split_was_given: bool = False) -> Dataset:
    """Tokenise and split the data. If a part has its own files, others are cut only if --split is given."""
    selection = select_files(settings)
    corpus, tables = selection.corpus, selection.tables
    tokenizer, notes = choose_tokenizer(settings, selection)
    name = describe(all_files(corpus) + all_files(tables))
    data, digest = Dataset(selection.task, name, tokenizer, selection.notes + notes), hashlib.sha256()
    from_files = [part for part in PARTS[1:] if corpus[part] or tables[part]]
    shares = _shares(settings.split, from_files, split_was_given, data.notes)
    for part, paths in corpus.items():
        if not paths:
            continue
        text = _read_corpus(paths, tokenizer, settings)
        if part == "train":
            spans = split(len(text.tokens), shares, 2, describe(paths), "tokens")
            data.text = {part: text.tokens.part(span) for part, span in spans.items()}
        else:
            data.text[part] = _not_empty(text.tokens, paths)
            digest.update(part.encode())
        data.notes += text.notes
        digest.update(f"{text.digest} {len(text.tokens) * (tokenizer.eos_id is not None)}".encode())
    if data.task == "chat":
        digest.update(_add_chats(data, tables, shares, settings.text_column).encode())
    elif all_files(tables):
        rows = tokenise_rows(all_files(tables), tokenizer, settings.text_column, settings.label_column)
        data.notes += rows.notes
        _add_rows(data, rows, tables, shares)
        digest.update(rows.digest.encode())
        for labelled in (*data.classes.values(), *data.scores.values()):
            digest.update(labelled.targets.tobytes() + (b"|" if from_files else b""))
    data.identity = {
        "task": data.task,
        "split": [round(100 * share / sum(shares), 6) for share in shares],
        "tokenizer": {
            "is": f"{tokenizer.name} ({tokenizer.vocab_size:,} tokens)",
            "sha256": tokenizer.fingerprint(),
        },
        "data": {"is": f"{data.name} ({_sizes(data)})", "sha256": digest.hexdigest()},
    }
    return data


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """What changed between two identities. Moving a file, or saving it another way, changes nothing."""
    changes = [
        f"the {key} was {saved[key]} and is now {current[key]}"
        for key in ("task", "split")
        if saved[key] != current[key]
    ]
    for key in ("tokenizer", "data"):
        was, now = saved[key], current[key]
        if was["sha256"] != now["sha256"]:
            changes.append(
                f"the {key} is still {now['is']}, but its content has changed"
                if was["is"] == now["is"]
                else f"the {key} was {was['is']} and is now {now['is']}"
            )
    return changes


def split(size: int, shares: Sequence[float], least: int, name: str, unit: str) -> dict[str, range]:
    """Consecutive spans. A part whose share is not zero gets at least `least` items."""
    if not size:
        raise DataError(f"{name} is empty: it has no {unit} of text. Give --data something to train on.")
    if not shares[0]:
        raise DataError("--split gives the training part nothing. Make its first number positive.")
    train, valid, test = (Fraction(str(share)) for share in shares)
    total = train + valid + test
    valid_end = min(math.floor(size * (train + valid) / total), size - least * bool(test))
    train_end = min(math.floor(size * train / total), valid_end - least * bool(valid))
    if train_end < least:
        raise DataError(
            f"{name} has only {size:,} {unit}, too short to split. Give more data, or use --split 100 0 0."
        )
    return dict(
        zip(PARTS, (range(train_end), range(train_end, valid_end), range(valid_end, size)), strict=True)
    )


def _shares(asked: Sequence[float], from_files: list[str], given: bool, notes: list[str]) -> Sequence[float]:
    """How the training files are cut."""
    if not from_files:
        return asked
    shares = [
        share if part == "train" or (given and part not in from_files) else 0
        for part, share in zip(PARTS, asked, strict=True)
    ]
    if given and shares != list(asked):
        notes.append(f"--split cuts nothing for {' and '.join(from_files)}, which the files give.")
    if not given and "valid" not in from_files:
        notes.append("No file holds a validation part. --split 95 5 0 would cut one from the training data.")
    return shares


def _not_empty(part: _Sized, paths: list[Path]) -> _Sized:
    if not len(part):
        raise DataError(
            f"{describe(paths)} is empty, so there is nothing to evaluate. Fill it, or remove it."
        )
    return part


def _read_corpus(paths: list[Path], tokenizer: Tokenizer, settings: Settings) -> Tokenised:
    others = [path for path in paths if not is_token_file(path)]
    if len(others) == len(paths):
        return tokenise_text(paths, tokenizer, settings.text_column)
    if others:
        raise DataError(
            f"--data mixes token files with {others[0]}, which is not one. Give only .bin files, or none."
        )
    files, largest_ids = open_token_files(paths, settings.token_type)
    for path, largest in zip(paths, largest_ids, strict=True):
        if largest >= tokenizer.vocab_size:
            raise DataError(
                f"{path} holds the token id {largest:,}, but the tokenizer {tokenizer.name} has only "
                f"{tokenizer.vocab_size:,} tokens. Name the one that made the file with --tokenizer, "
                "and the ids' type with --token-type."
            )
    return Tokenised(Tokens.join(*files), " ".join(file.identity for file in files), [])


def _row_spans(files: list[tuple[str, Path, int]], shares: Sequence[float]) -> dict[str, range]:
    """Each part's rows, from the part, the path and the number of rows of each file, in order of part."""
    paths = {part: [path for own, path, _ in files if own == part] for part in PARTS}
    sizes = {part: sum(size for own, _, size in files if own == part) for part in PARTS}
    name = describe(paths["train"] or [path for _, path, _ in files])
    spans, start = split(sizes["train"], shares, 1, name, "rows"), sizes["train"]
    for part in PARTS[1:]:
        if paths[part]:
            spans[part] = _not_empty(range(start, start + sizes[part]), paths[part])
            start += sizes[part]
    return spans


def _sized(tables: Files, sizes: list[int]) -> list[tuple[str, Path, int]]:
    files = [(part, path) for part, paths in tables.items() for path in paths]
    return [(*file, size) for file, size in zip(files, sizes, strict=True)]


def _add_chats(data: Dataset, tables: Files, shares: Sequence[float], column: str) -> str:
    """Returns a digest of the conversations and their parts."""
    template = ChatTemplate(data.tokenizer)
    chats = tokenise_chats(all_files(tables), data.tokenizer, template, column)
    spans = _row_spans(_sized(tables, chats.rows_in_files), shares)
    whole = Rows(chats.tokens, chats.bounds[:-1], np.diff(chats.bounds), chats.first_trained)
    data.chats = {part: whole.part(span) for part, span in spans.items()}
    data.trained, data.end_of_turn = chats.trained, template.end_of_turn
    data.notes += chats.notes
    if template.end_of_turn is None:
        data.notes.append(
            "The chat template ends a reply with no special token, so generation will not stop there."
        )
    return f"{chats.digest} {[len(span) for span in spans.values()]}"


def _add_rows(data: Dataset, rows: Tokenised, tables: Files, shares: Sequence[float]) -> None:
    scored = [
        data.task == "regress" or (data.task == "multitask" and column.holds_scores())
        for column in rows.labels
    ]
    lengths = [len(column.values) for column in rows.labels]
    for kind in sorted(set(scored)):
        own = [is_scored == kind for is_scored in scored]
        columns, chosen = list(compress(rows.labels, own)), np.repeat(own, lengths)
        spans = _row_spans(list(compress(_sized(tables, lengths), own)), shares)
        if kind:
            targets = np.concatenate([column.scores() for column in columns])
        else:
            data.labels, targets, notes = class_ids(columns)
            name = describe([column.path for column in columns])
            is_cut = any(shares[1:]) or not (tables["valid"] or tables["test"])
            data.notes += notes + _check_classes(name, data.labels, targets[: len(spans["train"])], is_cut)
        whole = Rows(rows.tokens, rows.bounds[:-1][chosen], np.diff(rows.bounds)[chosen], targets)
        (data.scores if kind else data.classes).update(
            {part: whole.part(span) for part, span in spans.items()}
        )


def _check_classes(name: str, labels: tuple[str, ...], trained: np.ndarray, is_cut: bool) -> list[str]:
    counts = np.bincount(trained, minlength=len(labels))
    advice = (
        "The parts are cut in file order, so shuffle a file that is sorted by label."
        if is_cut
        else "Check that all files spell the labels alike."
    )
    if np.count_nonzero(counts) < 2:
        raise DataError(
            f"Every training row of {name} has the label {labels[trained[0]][:40]!r}. "
            f"Check --label-column. {advice}"
        )
    notes = []
    if unseen := [label[:40] for label, count in zip(labels, counts, strict=True) if not count]:
        notes.append(f"{len(unseen):,} of the classes, such as {unseen[0]!r}, have no training row. {advice}")
    elif is_cut and len(trained) > 10 * len(labels) and np.count_nonzero(np.diff(trained)) < len(labels):
        notes.append(f"{name} is sorted by label, so validation will not see every class. {advice}")
    if len(labels) > max(20, len(trained) / 2):
        notes.append(
            f"{len(labels):,} classes for {len(trained):,} training rows: check --label-column, or use "
            "--task regress."
        )
    return notes


def _sizes(data: Dataset) -> str:
    kinds: list[tuple[Mapping[str, Tokens | Rows], str]] = [
        (data.text, "tokens"),
        (data.classes, f"rows in {len(data.labels or ())} classes"),
        (data.scores, "scored rows"),
        (data.chats, "conversations"),
    ]
    return ", ".join(
        " / ".join(f"{len(parts[part]):,}" for part in PARTS) + f" {unit}" for parts, unit in kinds if parts
    )
