"""Tokenizers on disk. Every kind is saved in Hugging Face's format, so Transformers loads it too."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from accel.errors import DataError, suggest
from accel.launchers.data.subwords import Subwords
from accel.launchers.data.tokenizer import Bytes, Chars, Ids, Tokenizer
from accel.textfiles import read_text

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt")
_TEMPLATE = "chat_template.jinja"
_LARGEST_FILE, _LARGEST_TEMPLATE = 256 * 2**20, 2**20
# Older folders name no special tokens, and rely on the defaults of a Transformers class.
_USUAL_NAMES = {
    "pad": ("[PAD]", "<pad>"),
    "eos": ("<|endoftext|>", "</s>"),
    "bos": ("<s>",),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}


class NoTokenizerError(DataError):
    """A model's folder holds no tokenizer files at all."""


def save_tokenizer(tokenizer: Tokenizer, folder: str | os.PathLike[str]) -> None:
    portable = tokenizer.portable()
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": portable.id_to_token(token) for role, token in tokenizer.special.items()},
        "accel": {"kind": type(tokenizer).__name__.lower(), "name": tokenizer.name},
    }
    if tokenizer.chat_template is not None:
        config["chat_template"] = tokenizer.chat_template
    if "cls" in tokenizer.special and "mask" in tokenizer.special:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    for name, text in (
        ("tokenizer.json", portable.to_str()),
        ("tokenizer_config.json", json.dumps(config, indent=1)),
    ):
        partial = Path(folder, f".{name}.tmp")
        partial.write_text(text, "utf-8")
        partial.replace(Path(folder, name))


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """From "bytes", a run folder, a Hugging Face folder, its tokenizer.json, or a name on the hub."""
    name = os.fspath(source)
    if name == "bytes":
        return Bytes()
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        path = _download(name)
    elif (path / "manifest.json").is_file() and path.resolve().parent.name == "checkpoints":
        path = path.resolve().parents[1]
    folder, file = (path, path / "tokenizer.json") if path.is_dir() else (path.parent, path)
    try:
        config = {key: value for part in _CONFIGS for key, value in _read_config(folder / part).items()}
        tokenizer = _restore(name, _read_vocabulary(name, file, config), config)
        tokenizer.chat_template = _chat_template(folder, config)
        return tokenizer
    except DataError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"The tokenizer in {name} is damaged ({error}). Copy or download it again.") from None


def load_chat_template(source: str) -> str:
    """From a Jinja file, or from anything that names a tokenizer."""
    path = Path(os.path.expanduser(source))
    if path.suffix != ".json" and (path.is_file() or path.suffix in (".jinja", ".j2")):
        return read_text(path, _LARGEST_TEMPLATE)
    template = load_tokenizer(path.parent if path.is_file() else source).chat_template
    if template is None:
        raise DataError(f"--chat-template {source} has no chat template. Give a Jinja file, or a chat model.")
    return template


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / _TEMPLATE).is_file():
        return read_text(folder / _TEMPLATE, _LARGEST_TEMPLATE)
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(name, allow_patterns=[*_CONFIGS, *_VOCABULARIES, "tokenizer.model", _TEMPLATE])
        )
    except Exception as error:  # a bad name, no network, a gated model: the hub's errors share no base
        advice = suggest(name, ["bytes", "chars"]) or " Check the name and the network."
        raise DataError(
            f"The tokenizer {name!r} is not bytes, chars or a folder, and the Hugging Face hub did not give "
            f"it ({type(error).__name__}).{advice}"
        ) from None


def _read_config(path: Path) -> dict[str, Any]:
    return json.loads(read_text(path, _LARGEST_FILE)) if path.is_file() else {}


def _read_vocabulary(name: str, file: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    if file.is_file():
        return tokenizers.Tokenizer.from_str(read_text(file, _LARGEST_FILE))
    words, pieces, merges = (file.with_name(part) for part in _VOCABULARIES[1:])
    if words.is_file():
        bert = BertWordPieceTokenizer(
            str(words),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(bert.to_str())
    if pieces.is_file() and merges.is_file():
        gpt = ByteLevelBPETokenizer(str(pieces), str(merges), config.get("add_prefix_space", False))
        gpt.add_special_tokens([token for token in _USUAL_NAMES["eos"] if gpt.token_to_id(token) is not None])
        return tokenizers.Tokenizer.from_str(gpt.to_str())
    if file.with_name("tokenizer.model").is_file():
        raise DataError(
            f"{name} has only a SentencePiece tokenizer.model. Write its tokenizer.json with Transformers "
            "(AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)) and give --tokenizer FOLDER."
        )
    raise NoTokenizerError(f"{name} holds no tokenizer.json. Give a folder that does, or a name on the hub.")


def _restore(name: str, inner: tokenizers.Tokenizer, config: dict[str, Any]) -> Tokenizer:
    ours = config.get("accel", {})
    symbols, marked = inner.get_vocab_size(with_added_tokens=False), "mask_token" in config
    if ours.get("kind") == "bytes":
        return Bytes(marked)
    if ours.get("kind") == "chars":
        return Chars("".join(inner.id_to_token(token) or "" for token in range(symbols)), marked)
    if ours.get("kind") == "ids":
        return Ids(symbols, marked)
    reserved = {token.content for token in inner.get_added_tokens_decoder().values()}
    special = {}
    for role, usual in _USUAL_NAMES.items():
        named = config.get(f"{role}_token") or next((token for token in usual if token in reserved), "")
        token = inner.token_to_id(named["content"] if isinstance(named, dict) else named) if named else None
        if token is not None:
            special[role] = token
    if "mask" not in special:  # <s> and </s> stand for cls and sep only in an encoder's vocabulary
        special = {role: token for role, token in special.items() if role not in ("cls", "sep")}
    return Subwords(ours.get("name", name), inner, special)
