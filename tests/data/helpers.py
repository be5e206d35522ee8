import bz2
import codecs
import gzip
import lzma
import sys

import numpy as np

from accel.launchers.data.dataset import load_data
from accel.plan.settings import Settings

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# The ways in which one text may have been saved.
SAVED_AS = {
    "utf-8": str.encode,
    "utf-8 with mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with mark": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with mark": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac lines": lambda text: text.replace("\n", "\r").encode(),
    "doubled returns": lambda text: text.replace("\n", "\r\r\n").encode(),
    "dos end mark": lambda text: text.encode() + b"\x1a",
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "zstd in two frames": lambda text: zstd.compress(text.encode()[:9]) + zstd.compress(text.encode()[9:]),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def load(*paths, **settings):
    given = Settings(data=tuple(map(str, paths)), **{"split": (100, 0, 0), **settings})
    return load_data(given, split_was_given="split" in settings)


def ids_of(tokens):
    return tokens.take(np.arange(len(tokens))).tolist() if len(tokens) else []


def text_of(data, part="train"):
    return data.tokenizer.decode(ids_of(data.text[part]))


def rows_of(data, part="train"):
    rows = (data.classes or data.scores)[part]
    ids = ids_of(rows.tokens)
    return [
        (data.tokenizer.decode(ids[start : start + length]), data.labels[target] if data.labels else target)
        for start, length, target in zip(rows.starts, rows.lengths, rows.targets.tolist(), strict=True)
    ]
