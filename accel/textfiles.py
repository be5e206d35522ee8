"""Text files as people save them, read in a stream. Whatever the encoding, lines end in "\\n"."""

import codecs
import os
import re
import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from io import BufferedReader
from itertools import chain
from pathlib import Path

from accel.errors import AccelError, DataError, import_extra

MAX_LINE = 16 * 2**20  # characters
_BLOCK = 2**18

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_OTHER_FORMATS = (
    (rb"PK\x03\x04", "a zip archive or an Office file. Unpack it, or save it as text or CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Office file. Save it as text or CSV"),
    (rb"%PDF-\d", "a PDF file. Extract its text first"),
    (rb"PAR1\x15|ARROW1\0", "a Parquet or Arrow file, which is read only as data, and only unpacked"),
    (rb"(?s:.{257})ustar[\0 ]", "a tar archive. Unpack it first"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`"),
)
# Each compression format: its first bytes, and the module that reads it. pzstd starts with a skippable frame.
_COMPRESSIONS = {
    "gzip": (rb"\x1f\x8b", "gzip"),
    "xz": (rb"\xfd7zXZ", "lzma"),
    "bzip2": (rb"BZh\d1AY", "bz2"),
    "zstd": (
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
    ),
}
# UTF-8 that no Windows-1252 text has: a Latin letter ("Ã©", though "IRMÃ”" is a word), punctuation ("â€™"),
# an emoji, or two characters of any script in a row.
_SURELY_UTF8 = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf](?<![A-Z].[\x85\x92-\x94\xa0\xab\xbb])|\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f"
    rb"|(?:[\xc6-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, compressed or not, with any line ending."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.encoding: str | None = None  # None while everything read is ASCII
        self.bytes_read = 0  # on disk, for progress bars
        self._line = 1

    def chunks(self) -> Iterator[str]:
        """The text in pieces of bounded size, cut anywhere."""
        self._line, held = 1, ""
        for text in self._decoded():
            text = held + text
            # The next piece may bring a "\r"'s "\n"; DOS's end-of-file mark counts only at the very end.
            held = text[len(text[:-2]) + len(text[-2:].rstrip("\r\x1a")) :]
            text = _unix_lines(text[: len(text) - len(held)])
            if (nul := text.find("\0")) >= 0:
                raise self._error(
                    text[:nul], "holds a NUL byte, so it is binary or damaged. Give a text file"
                )
            self._line += text.count("\n")
            if text:
                yield text
        if held := held.rstrip("\x1a"):
            yield _unix_lines(held)

    def lines(self) -> Iterator[str]:
        """Each line without its ending. One longer than MAX_LINE is refused before the rest is read."""
        number, rest = 1, ""
        for chunk in self.chunks():
            lines = (rest + chunk).split("\n")
            if len(lines[0]) > MAX_LINE:
                raise DataError(
                    f"{self.path}, line {number}: longer than the limit of {MAX_LINE:,} characters. "
                    "Put each record on a line of its own."
                )
            rest = lines.pop()
            number += len(lines)
            yield from lines
        if rest:
            yield rest

    def _blocks(self) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as file:
                head = file.peek(8)
                compression = next(
                    (name for name, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)), None
                )
                for block in (
                    self._decompressed(file, compression)
                    if compression
                    else iter(lambda: file.read(_BLOCK), b"")
                ):
                    self.bytes_read = file.tell() if file.seekable() else 0
                    yield block
        except (OSError, ValueError) as error:
            if isinstance(error, AccelError):
                raise
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"Cannot read {self.path}: {cause}. Check the path.") from None

    def _decompressed(self, file: BufferedReader, compression: str) -> Iterator[bytes]:
        name, options = _COMPRESSIONS[compression][1], {}
        if compression == "zstd":
            library = import_extra(name, "zstd", f"Reading {self.path}")
            # Large dumps are compressed with `zstd --long=31`.
            options = {"options": {library.DecompressionParameter.window_log_max: 31}}
        else:
            library = import_module(name)
        own_error = getattr(library, "ZstdError", getattr(library, "LZMAError", zlib.error))
        try:
            with library.open(file, **options) as stream:
                yield from iter(lambda: stream.read(_BLOCK), b"")
            # Python takes a damaged later frame for the end of the file.
            if file.read(_BLOCK).strip(b"\0"):
                raise EOFError("its end cannot be unpacked")
        except (EOFError, OSError, own_error) as error:
            raise DataError(
                f"{self.path} is a damaged {compression} file ({error}). Copy or pack it again."
            ) from None

    def _decoded(self) -> Iterator[str]:
        blocks = self._blocks()
        head = self._recognise(next(blocks, b""))
        decoder, tail = None, b""
        for block in chain([head], filter(None, blocks), [None]):
            data = block or b""
            if self.encoding is None:
                if data.isascii():
                    yield data.decode("ascii")
                    continue
                # Look ahead, since one block may end in the middle of its only non-ASCII character.
                ahead = next(blocks, b"")
                data += ahead
                self.encoding = self._eight_bit_encoding(data, at_end=len(ahead) < _BLOCK)
            if self.encoding == "windows-1252":
                self._refuse_utf8(tail, data)
                tail = data[-8:]
            decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
            try:
                yield decoder.decode(data, final=block is None)
            except UnicodeDecodeError as error:
                raise self._error(
                    error.object[: error.start].decode(self.encoding, "replace"),
                    f"byte 0x{error.object[error.start]:02X} is not valid {self.encoding.upper()}, which the "
                    "text before it is. Repair that line, or save the file as UTF-8",
                ) from None

    def _refuse_utf8(self, tail: bytes, data: bytes) -> None:
        """`tail` is the end of the block before, which may have cut a character."""
        for match in _SURELY_UTF8.finditer(tail + data):
            if match.end() > len(tail):
                raise self._error(
                    data[: max(0, match.start() - len(tail))].decode("latin-1"),
                    "is UTF-8, but other bytes of the file are Windows-1252, so it mixes encodings. "
                    "`grep -naxv '.*'` lists the lines that are not UTF-8: repair those",
                )

    def _recognise(self, head: bytes) -> bytes:
        """Set the encoding if the first block shows it, and return that block without its mark."""
        for pattern, what in _OTHER_FORMATS:
            if re.match(pattern, head):
                raise DataError(f"{self.path} is {what}.")
        self.encoding = None
        for mark, encoding in _BYTE_ORDER_MARKS:
            if head.startswith(mark):
                self.encoding = encoding
                while head.startswith(mark):
                    head = head[len(mark) :]
                return head
        self.encoding = _unmarked_utf16(head[:8192])
        sample = head[:8192].decode(self.encoding or "latin-1", "replace")
        if len(_CONTROLS.findall(sample)) > 2 + len(sample) / 50:
            raise DataError(f"{self.path} is a binary file, not text. Check the path.")
        return head

    def _eight_bit_encoding(self, data: bytes, at_end: bool) -> str:
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(data, at_end)
        invalid = len(re.findall("[\udc80-\udcff]", text))
        if not invalid:
            return "utf-8"
        valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
        if valid * 2 >= invalid:
            return "utf-8"  # damaged or mixed: the decoder will name the line
        # Western text has accents here and there; Cyrillic, Greek and Chinese code pages fill whole words.
        runs = re.findall(rb"[\x80-\xff]+", data.replace(b"\xa0", b" "))
        if sum(len(run) for run in runs if len(set(run)) > 3) * 3 > sum(map(len, runs)):
            raise DataError(
                f"{self.path} is neither UTF-8 nor Windows-1252, and its code page cannot be guessed. "
                "Convert it, for example with `iconv -f GBK -t UTF-8`."
            )
        return "windows-1252"

    def _error(self, text_before: str, cause: str) -> DataError:
        line = self._line + _unix_lines(text_before).count("\n")
        return DataError(f"{self.path}, line {line}: {cause}.")


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """A whole small file. The limit is on its text as UTF-8, so a compression bomb stops there too."""
    pieces, size = [], 0
    for chunk in TextFile(path).chunks():
        size += len(chunk.encode())
        if size > limit_bytes:
            raise DataError(
                f"{path} is larger than the limit of {limit_bytes:,} bytes. Is it the right file?"
            )
        pieces.append(chunk)
    return "".join(pieces)


def _unix_lines(text: str) -> str:
    if "\r" not in text:
        return text
    # "\r\r\n" is what Python's csv module writes on Windows when newline="" is forgotten.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_utf16(sample: bytes) -> str | None:
    """Spaces and line ends put zero bytes on one side of UTF-16's pairs, in any script."""
    if b"\0" not in sample:
        return None
    if sample.count(0) * 3 < len(sample) and not re.search(rb"[\x01-\x08\x0e-\x19\xff]", sample):
        return None  # 8-bit text with a stray NUL
    scores = {}
    for encoding in ("utf-16-le", "utf-16-be"):
        text = sample.decode(encoding, "ignore")
        scores[encoding] = len(re.findall("[!-~]", text)) + 10 * len(re.findall("[\t\n\r ，。]", text))
    other, best = sorted(scores, key=scores.__getitem__)
    return best if scores[best] > max(4 * scores[other], len(sample) / 20) else None
