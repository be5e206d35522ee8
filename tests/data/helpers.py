import codecs
import gzip

import numpy as np

from accel.launchers.data.dataset import load_data
from accel.plan.settings import Settings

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
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def load(*paths, **settings):
    return load_data(Settings(data=tuple(map(str, paths)), **{"split": (100, 0, 0), **settings}))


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
