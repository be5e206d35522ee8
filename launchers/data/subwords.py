"""Hugging Face tokenizers, and how to feed them a text that does not fit in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import tokenizers

from accel.errors import DataError
from accel.launchers.data.tokenizer import Tokenizer
from accel.textfiles import MAX_LINE

PIECE = 2**14  # characters; the library's speed per character falls on longer inputs
_CONTEXT = 128
_PIECES_AT_ONCE = 32
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")


class Subwords(Tokenizer):
    def __init__(self, name: str, inner: tokenizers.Tokenizer, special: Mapping[str, int]) -> None:
        inner.no_padding()
        inner.no_truncation()
        self.name, self._inner, self.special = name, inner, special
        self.vocab_size = max(inner.get_vocab().values(), default=0) + 1
        # The post-processor's template is not public, so watch what it does to one word.
        probe = inner.encode(inner.decode([self.vocab_size // 2], skip_special_tokens=False) + " a")
        own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if own:
            self.opening, self.closing = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(
                f"The tokenizer {self.name} cannot read this text ({error}). Use another."
            ) from None
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def portable(self) -> tokenizers.Tokenizer:
        return self._inner

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        pieces = self._pieces(chunks)
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            texts, overlaps = zip(*batch, strict=True)
            for ids, overlap in zip(self.encode_batch(list(texts)), overlaps, strict=True):
                yield ids[overlap:]

    def _pieces(self, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Overlapping pieces, each with the number of leading tokens that the one before has given.

        The overlap takes whatever a tokenizer does at the start of a text, such as adding a space.
        """
        text, overlap, searched = "", 0, PIECE
        for chunk in chunks:
            text += chunk
            while searched < (end := len(text) - _CONTEXT):
                cut, tokens_before = self._find_cut(text, searched, end)
                if cut:
                    yield text[:cut], overlap
                    text, overlap = text[cut - _CONTEXT :], tokens_before
                searched = PIECE if cut else end
            if len(text) > MAX_LINE:
                raise DataError(
                    f"The text runs for more than the limit of {MAX_LINE:,} characters without a break "
                    "between words. Add line breaks, or use --tokenizer bytes or chars."
                )
        yield text, overlap

    def _find_cut(self, text: str, start: int, end: int) -> tuple[int, int]:
        """The first word end where the text that follows leaves the tokens before it as they are."""
        for match in islice(_WORD_END.finditer(text, start, end), 64):
            cut = match.start()
            before, across = self.encode_batch(
                [text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]]
            )
            if np.array_equal(before, across[: len(before)]):
                return cut, len(before)
        return 0, 0

    def _definition(self) -> object:
        return json.loads(self._inner.to_str())
