import gzip
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel import textfiles
from accel.errors import DataError
from accel.textfiles import TextFile, read_text
from tests.data.helpers import SAVED_AS

TEXT = "A café, naïve – but “fine”.\n\nPrice: 5 €\n"


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_way_of_saving_reads_alike(write, way):
    assert read_text(write("a.txt", SAVED_AS[way](TEXT)), 1000) == TEXT


@pytest.mark.parametrize("text", ["Привет, мир\nещё строка\n", "你好，世界。\n第二行一开始\n第三行\n", "{}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_other_scripts_without_a_mark(write, text, encoding):
    assert read_text(write("a.txt", text.encode(encoding)), 1000) == text


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.text("ab é€😀\n", max_size=60),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
    st.integers(4, 12),
)
def test_block_boundaries_change_nothing(tmp_path_factory, text, encoding, ending, block):
    path = tmp_path_factory.getbasetemp() / "blocks.txt"
    path.write_bytes(text.replace("\n", ending).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfiles, "_BLOCK", block)
        assert "".join(TextFile(path).chunks()) == text
        assert list(TextFile(path).lines()) == text.splitlines()


@pytest.mark.parametrize("ending", ["é", "é and more"])
@pytest.mark.parametrize("before", [2**18 - 1, 2**19 + 5])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(write, encoding, before, ending):
    text = "a" * before + ending
    assert read_text(write("a.txt", text.encode(encoding)), 2**20) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\né\n".encode() + b"caf\xe9 au lait\n", "line 3: byte 0xE9 is not valid UTF-8"),
        ("é\r\nlast €".encode()[:-1], "line 2: byte 0xE2"),
        (b"one\ntwo \x81 three", "line 2: byte 0x81 is not valid WINDOWS-1252"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* UTF-16"),
        (b"some plain words\nand a \0 among some more of them", "line 2: holds a NUL"),
        ("Привет, дорогой читатель".encode("cp1251"), "neither UTF-8 nor Windows-1252"),
        ("你好，世界。第二行".encode("gbk"), "neither UTF-8 nor Windows-1252"),
        (random.Random(0).randbytes(5000), "binary"),
        (bytes(500), "binary"),
        (gzip.compress(TEXT.encode())[:-6], "damaged gzip"),
        (SAVED_AS["xz"](TEXT)[:-20], "damaged xz"),
        (SAVED_AS["zstd in two frames"](TEXT)[:-4], "damaged zstd"),
        (b"it\x92s\n" + b"plain words\n" * 90_000 + "café\n".encode(), "line 90002: .* mixes encodings"),
        (b"it\x92s\n" * 49 + "Привет".encode(), "line 50: .* mixes encodings"),
        (b"\x92".ljust(2**19 - 1, b"a") + "“".encode(), "line 1: .* mixes encodings"),
        (b"PK\x03\x04....", "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(write, content, message):
    with pytest.raises(DataError, match=f"a.txt.*{message}"):
        read_text(write("a.txt", content), 2**21)


@pytest.mark.parametrize("packing", ["xz", "bzip2", "zstd in two frames"])
def test_a_damaged_later_frame_is_not_taken_for_the_end(write, packing):
    first, second = SAVED_AS[packing](TEXT), SAVED_AS[packing](random.Random(0).randbytes(200_000).hex())
    with pytest.raises(DataError, match=r"a\.txt is a damaged"):
        read_text(write("a.txt", first + b"?" + second[1:]), 2**21)


def test_windows_1252_that_happens_to_be_valid_utf8_in_places(write):
    text = "« Un café\xa0», “IRMÃ”, „Spaß“, “CAFÉ”, “olé…” à côté, déjà été"
    assert read_text(write("a.txt", text.encode("cp1252")), 1000) == text


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(DataError, match="Cannot read"):
            read_text(path, 10)


def test_limits_stop_the_reading_early(write, monkeypatch):
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        read_text(write("bomb.gz", gzip.compress(b"a" * 2**22)), 1000)
    monkeypatch.setattr(textfiles, "MAX_LINE", 2**18)
    file = TextFile(write("long.txt", b"short\n" + b"a" * 2**22))
    with pytest.raises(DataError, match="line 2: longer than the limit"):
        list(file.lines())
    assert file.bytes_read < 2**20
