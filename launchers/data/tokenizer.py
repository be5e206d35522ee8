"""What tasks and generation ask of a tokenizer, and the three that need no files."""

import hashlib
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tokenizers

from accel.errors import DataError

BERT_MARKS = {"pad": "[PAD]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_REPLACEMENT_CHARACTER = "\ufffd"


class Tokenizer(ABC):
    name: str
    vocab_size: int
    special: Mapping[str, int]  # by role: pad, eos, cls, sep, mask, ...
    opening: Sequence[int] = ()  # what goes before a single text, such as [CLS]
    closing: Sequence[int] = ()
    chat_template: str | None = None

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, without special tokens."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def portable(self) -> tokenizers.Tokenizer:
        """The same tokenizer in the form that Hugging Face's libraries load."""

    @property
    def pad_id(self) -> int | None:
        return self.special.get("pad", self.eos_id)

    @property
    def eos_id(self) -> int | None:
        return self.special.get("eos")

    @property
    def dtype(self) -> str:
        return "u1" if self.vocab_size <= 2**8 else "<u2" if self.vocab_size <= 2**16 else "<u4"

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise DataError(
                f"The text {text[:60]!r} is not valid Unicode. Type it in a UTF-8 terminal."
            ) from None
        return self.encode_batch([text])[0].tolist()

    def prompt(self, text: str) -> list[int]:
        return [*self.opening, *self.encode(text)]

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of one long text, the same wherever it was cut."""
        for chunk in chunks:
            yield from self.encode_batch([chunk])

    def stream(self, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
        """Text as ids arrive. A character that spans several ids waits until it is whole."""
        # A token's text can depend on the one before (its leading space), so a few stay in view.
        seen, waiting = list(prompt[-4:]), []
        for token in ids:
            waiting.append(token)
            text = self._text_after(seen, waiting)
            if text and not text.endswith(_REPLACEMENT_CHARACTER):
                yield text
                seen, waiting = waiting, []
        if text := self._text_after(seen, waiting):
            yield text

    def fingerprint(self) -> str:
        definition = [self._definition(), sorted(self.special.items()), [*self.opening], [*self.closing]]
        return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()

    def _definition(self) -> object:
        return [self.name, self.vocab_size]

    def _text_after(self, seen: list[int], ids: list[int]) -> str:
        return self.decode(seen + ids)[len(self.decode(seen)) :]


class _BuiltIn(Tokenizer):
    """`symbols` ordinary ids, followed by BERT's four marks where a task needs them."""

    def __init__(self, symbols: int, marked: bool) -> None:
        self.special = {role: symbols + place for place, role in enumerate(BERT_MARKS)} if marked else {}
        self.vocab_size = symbols + len(self.special)
        self.symbols = symbols
        if marked:
            self.opening, self.closing = [self.special["cls"]], [self.special["sep"]]

    def _with_marks(self, portable: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
        if self.special:
            portable.add_special_tokens(list(BERT_MARKS.values()))
            portable.post_processor = tokenizers.processors.BertProcessing(
                (BERT_MARKS["sep"], self.special["sep"]), (BERT_MARKS["cls"], self.special["cls"])
            )
        return portable


class Bytes(_BuiltIn):
    name = "bytes"

    def __init__(self, marked: bool = False) -> None:
        super().__init__(256, marked)

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token < 256).decode("utf-8", "replace")

    def portable(self) -> tokenizers.Tokenizer:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        portable = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        portable.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
        )
        return self._with_marks(portable)


class Chars(_BuiltIn):
    name = "chars"

    def __init__(self, alphabet: str, marked: bool = False) -> None:
        super().__init__(len(alphabet), marked)
        self.alphabet = alphabet
        self._ids = np.full(sys.maxunicode + 1, -1, np.int32)
        self._ids[code_points(alphabet)] = np.arange(len(alphabet))

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        joined = "".join(texts)
        ids = self._ids.take(code_points(joined))
        if ids.min(initial=0) < 0:
            raise DataError(
                f"The character {joined[ids.argmin()]!r} was not in the text that this chars tokenizer was "
                "made from. Leave it out, or train with --tokenizer bytes, which reads any text."
            )
        return np.split(ids, np.cumsum([len(text) for text in texts]))[:-1]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in ids if token < self.symbols)

    def portable(self) -> tokenizers.Tokenizer:
        vocabulary = {character: token for token, character in enumerate(self.alphabet)}
        portable = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        portable.decoder = tokenizers.decoders.Fuse()
        return self._with_marks(portable)

    def _definition(self) -> object:
        return [self.name, self.alphabet]


class Ids(_BuiltIn):
    """For token files whose tokenizer was not named: text is the ids themselves, as in "15 7 301"."""

    name = "ids"

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        for word in (word for text in texts for word in text.split()):
            if not (word.isdecimal() and len(word) < 12 and int(word) < self.symbols):
                raise DataError(
                    f"{word[:40]!r} is not a token id below {self.symbols}. The token files came without "
                    "--tokenizer, so write ids separated by spaces, or train with --tokenizer NAME."
                )
        return [np.array([int(word) for word in text.split()], np.int64) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" {token}" for token in ids)

    def portable(self) -> tokenizers.Tokenizer:
        vocabulary = {str(token): token for token in range(self.symbols)}
        portable = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
        portable.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return self._with_marks(portable)


def code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
