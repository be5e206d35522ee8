"""What can be settled before anything is tokenised: the task, each file's use, and the tokenizer."""

from pathlib import Path

from accel.errors import DataError
from accel.launchers.data.corpus import alphabet
from accel.launchers.data.sources import find_files, is_table, is_token_file
from accel.launchers.data.token_files import open_token_file
from accel.launchers.data.tokenizer import Bytes, Chars, Ids, Tokenizer
from accel.launchers.data.tokenizer_files import NoTokenizerError, load_tokenizer
from accel.plan.settings import Settings

_MASKED_TASKS = ("mlm", "pretrain", "multitask")
_MAX_UNNAMED_VOCABULARY = 2**20


def files_for_task(settings: Settings) -> tuple[str, list[Path], list[Path]]:
    """The task, the files that it reads as running text, and those that it reads as labelled rows."""
    task = settings.task or ("mlm" if settings.model == "bert" else "lm")
    paths = find_files(settings.data)
    if task in ("classify", "regress"):
        return task, [], paths
    if task != "multitask":
        return task, paths, []
    corpus, tables = [path for path in paths if not is_table(path)], [*filter(is_table, paths)]
    if not corpus or not tables:
        raise DataError(
            "--task multitask mixes running text with labelled rows. Give --data at least one text or token "
            "file and one table (.jsonl, .csv or .tsv)."
        )
    return task, corpus, tables


def choose_tokenizer(settings: Settings) -> tuple[Tokenizer, list[str]]:
    """The tokenizer and notes on the choice. `chars` reads the text once for its alphabet."""
    task, corpus, tables = files_for_task(settings)
    inherited, notes = _inherited(settings), []
    # A model trained on `chars` knows its own alphabet, which the new text would number differently.
    if inherited and settings.tokenizer in (None, inherited.name):
        tokenizer = inherited
    else:
        tokenizer = _new(settings, task in _MASKED_TASKS or settings.model == "bert", corpus, tables)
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
        elif isinstance(tokenizer, Ids):
            notes.append(
                "No --tokenizer was given, so the vocabulary is the token files' ids, up to their largest."
            )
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
        largest = max(open_token_file(path)[1] for path in token_files)
        if 256 <= largest < _MAX_UNNAMED_VOCABULARY:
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
    texts = [path for path in corpus if not is_table(path)]
    return Chars(alphabet(texts, [*filter(is_table, corpus), *tables], settings.text_column), marked)
