"""What can be settled before anything is tokenised: the task, each file's use, and the tokenizer."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from accel.errors import DataError
from accel.launchers.data.corpus import NO_LABEL, alphabet
from accel.launchers.data.formats import is_table, is_token_file
from accel.launchers.data.sources import describe
from accel.launchers.data.splits import Files, find_parts
from accel.launchers.data.tables import NoColumnError, read_table
from accel.launchers.data.token_files import open_token_files
from accel.launchers.data.tokenizer import Bytes, Chars, Ids, Tokenizer
from accel.launchers.data.tokenizer_files import NoTokenizerError, load_chat_template, load_tokenizer
from accel.plan.settings import Settings
from accel.textfiles import TextFile

_MASKED_TASKS = ("mlm", "pretrain", "multitask")
_NOT_FOR_CHAT = "--task chat cannot use the tokenizer {}. Use a model with bytes or a Hugging Face tokenizer."
_MAX_UNNAMED_VOCABULARY = 2**20


@dataclass(frozen=True)
class Selection:
    task: str
    corpus: Files  # read as running text
    tables: Files  # read as rows
    notes: list[str]


def all_files(files: Files) -> list[Path]:
    return [*chain.from_iterable(files.values())]


def select_files(settings: Settings) -> Selection:
    task = settings.task or _default_task(settings)
    files, notes = find_parts(settings)

    def holds_rows(path: Path) -> bool:
        return task in ("chat", "classify", "regress") or (
            task == "multitask" and is_table(path, settings.text_column)
        )

    corpus = {part: [path for path in paths if not holds_rows(path)] for part, paths in files.items()}
    tables = {part: [*filter(holds_rows, paths)] for part, paths in files.items()}
    if task == "multitask" and not (corpus["train"] and tables["train"]):
        raise DataError(
            "--task multitask mixes running text with labelled rows. Give --data at least one text or token "
            "file and one table (.jsonl, .csv or .tsv)."
        )
    # Benchmarks publish their test rows without the answers.
    if (
        task != "chat"
        and not settings.test_data
        and (hidden := [path for path in tables["test"] if _unlabelled(path, settings)])
    ):
        tables["test"] = [path for path in tables["test"] if path not in hidden]
        notes.append(f"{describe(hidden)} has no labels, so it is left out.")
    return Selection(task, corpus, tables, notes)


def _default_task(settings: Settings) -> str:
    from accel.models.families import tasks_of  # It loads torch, which the tokenising processes never need.

    return tasks_of(settings.model)[0]


def _unlabelled(path: Path, settings: Settings) -> bool:
    columns = [settings.text_column, settings.label_column]
    with suppress(NoColumnError):
        # Hugging Face's datasets writes -1 for a hidden class.
        labels = (cells[1].strip() for _, cells in read_table(TextFile(path), columns))
        return all(label in (*NO_LABEL, "-1") for label in labels)
    return any(islice(read_table(TextFile(path), columns[:1]), 1))


def choose_tokenizer(settings: Settings, selection: Selection) -> tuple[Tokenizer, list[str]]:
    """The tokenizer and notes on the choice. `chars` reads the text once for its alphabet."""
    task, corpus, tables = selection.task, all_files(selection.corpus), all_files(selection.tables)
    if task == "chat" and settings.tokenizer == "chars":
        raise DataError(_NOT_FOR_CHAT.format("chars"))
    if settings.chat_template and task != "chat":
        raise DataError(f"--chat-template is for conversations, and the task is {task}. Add --task chat.")
    inherited, notes = _inherited(settings), []
    # A model trained on `chars` knows its own alphabet, which the new text would number differently.
    if inherited and settings.tokenizer in (None, inherited.name):
        tokenizer = inherited
    else:
        marked = task in _MASKED_TASKS or _default_task(settings) in _MASKED_TASKS
        tokenizer = _new(settings, marked, corpus, tables)
        if inherited and not _same_ids(inherited, tokenizer):
            notes.append(
                f"{settings.from_} was trained with the tokenizer {inherited.name}, and {tokenizer.name} "
                "numbers tokens differently."
            )
        elif settings.from_ and not settings.tokenizer:
            notes.append(
                f"{settings.from_} holds no tokenizer, so {tokenizer.name} is used. "
                "Name its own with --tokenizer."
            )
        elif not settings.tokenizer and any(map(is_token_file, corpus)):
            notes.append(
                "No --tokenizer was given, so the token files' ids have no text. "
                + (
                    "The vocabulary ends at the largest, and `accel generate` reads and writes numbers."
                    if isinstance(tokenizer, Ids)
                    else "They are taken for bytes."
                )
            )
    if task == "chat" and isinstance(tokenizer, Chars | Ids):
        raise DataError(_NOT_FOR_CHAT.format(tokenizer.name))
    if settings.chat_template:
        tokenizer.chat_template = load_chat_template(settings.chat_template)
    missing = [role for role in ("mask", "cls", "sep") if role not in tokenizer.special]
    if task in _MASKED_TASKS and missing:
        raise DataError(
            f"--task {task} needs a {missing[0]} token, and the tokenizer {tokenizer.name} has none. "
            "Use a BERT tokenizer, or --tokenizer bytes or chars."
        )
    return tokenizer, notes


def _inherited(settings: Settings) -> Tokenizer | None:
    try:
        return load_tokenizer(settings.from_) if settings.from_ else None
    except DataError as error:
        if settings.tokenizer or isinstance(error, NoTokenizerError):
            return None
        raise


def _same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    return one.portable().get_vocab() == other.portable().get_vocab()


def _new(settings: Settings, marked: bool, corpus: list[Path], tables: list[Path]) -> Tokenizer:
    name, token_files = settings.tokenizer, [*filter(is_token_file, corpus)]
    if name is None and token_files:
        largest = max(open_token_files(token_files, settings.token_type)[1])
        # nanoGPT numbers characters, and keeps their table in a pickle, which could run code if opened.
        characters = token_files[0].with_name("meta.pkl").exists()
        if (characters or largest >= 256) and largest < _MAX_UNNAMED_VOCABULARY:
            return Ids(largest + 1, marked)
    if name in (None, "bytes"):
        return Bytes(marked)
    if name != "chars":
        return load_tokenizer(str(name))
    if token_files:
        raise DataError(
            f"--tokenizer chars needs text, and {token_files[0]} holds ids. "
            "Leave --tokenizer out, or name the one that made it."
        )
    column = settings.text_column
    texts, rows = ([path for path in corpus if is_table(path, column) == kind] for kind in (False, True))
    return Chars(alphabet(texts, rows + tables, column), marked)
