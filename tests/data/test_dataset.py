import errno
import os
import resource
import struct
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import DataError, SettingsError
from accel.launchers.data import cache as caching
from accel.launchers.data.dataset import PARTS, differences, split
from accel.launchers.data.tokenizer_files import load_tokenizer, save_tokenizer
from tests.data.helpers import SAVED_AS, ids_of, load, text_of

TEXT = "A café, naïve – but “fine”.\nPrice: 5 €\n" * 20


def test_shakespeare_is_split_as_nanogpt_splits_it(shared_data):
    data = load(shared_data / "tinyshakespeare.txt", tokenizer="chars", split=(90, 10, 0))
    assert data.tokenizer.vocab_size == 65
    assert [len(data.text[part]) for part in PARTS] == [1_003_854, 111_540, 0]


@pytest.mark.parametrize("way", SAVED_AS)
def test_saving_a_corpus_another_way_changes_nothing(write, way):
    data = load(write("other.txt", SAVED_AS[way](TEXT)), tokenizer="chars")
    assert text_of(data) == TEXT
    assert data.tokenizer.vocab_size == len(set(TEXT))
    assert differences(load(write("clean.txt", TEXT), tokenizer="chars").identity, data.identity) == []
    assert ["Windows-1252" in note for note in data.notes] == [True] * (way == "windows-1252")


def test_a_change_is_named(write):
    path = write("a.txt", TEXT)
    saved = load(path).identity
    assert differences(saved, load(path, split=(1, 0, 0)).identity) == []
    assert (
        "tokenizer was bytes (256 tokens) and is now chars"
        in differences(saved, load(path, tokenizer="chars").identity)[0]
    )
    assert "task was lm and is now mlm" in differences(saved, load(path, task="mlm").identity)[0]
    assert "split was [100.0, 0.0, 0.0]" in differences(saved, load(path, split=(9, 1, 0)).identity)[0]
    write("a.txt", TEXT.replace("5", "6"))
    assert "its content has changed" in differences(saved, load(path).identity)[0]


def test_a_changed_label_is_a_change(write):
    saved = load(write("a.csv", "text,label\na,1\nb,0\n"), task="classify").identity
    assert differences(saved, load(write("a.csv", "text,label\na,0\nb,1\n"), task="classify").identity)


def test_folders_and_globs(write, tmp_path):
    for name in ("part10.txt", "part2.txt", "sub/[x].txt", ".DS_Store", ".git/HEAD", "out/run.json"):
        write(f"corpus/{name}", name + " ")
    folder = tmp_path / "corpus"
    (folder / "sub" / "loop").symlink_to(folder)
    assert text_of(load(folder)) == "part2.txt part10.txt sub/[x].txt "
    assert text_of(load(folder / "part10.txt", folder / "part*")) == "part10.txt part2.txt "
    assert text_of(load(folder / "sub/[x].txt")) == "sub/[x].txt "


def test_data_that_is_not_there(write, tmp_path):
    (tmp_path / "nothing").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for paths, message in [
        ([], "nothing to train on"),
        ([write("corpus.txt", "text").with_name("corpos.txt")], "matches no file. Did you mean 'corpus.txt'"),
        ([tmp_path / "nothing"], "no files in it"),
        ([tmp_path / "pipe"], "not a regular file"),
        ([write("empty.txt", "")], "empty.txt is empty"),
        ([write("short.txt", "abc")], "too short"),
    ]:
        for tokenizer in ("bytes", "chars"):
            with pytest.raises(DataError, match=message):
                load(*paths, split=(90, 5, 5), tokenizer=tokenizer)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(300, 10**12), st.tuples(st.integers(1, 99), st.integers(0, 50), st.integers(0, 50)))
def test_parts_cover_the_data_in_order(size, shares):
    train, valid, test = split(size, shares, 1, "data", "rows").values()
    assert (train.start, train.stop, valid.stop, test.stop) == (0, valid.start, test.start, size)
    for part, share in zip((train, valid, test), shares, strict=True):
        assert bool(part) == bool(share)
        assert abs(len(part) - size * share / sum(shares)) <= 2


def test_a_small_table_still_has_every_part():
    assert [*map(len, split(10, (90, 5, 5), 1, "data", "rows").values())] == [8, 1, 1]


def test_the_cache_is_keyed_by_content_and_heals(write, cache):
    load(write("a.txt", TEXT))
    (tokens,) = cache.glob("*/tokens.bin")
    made = tokens.stat().st_mtime_ns
    load(write("moved.txt", TEXT))
    assert [file.stat().st_mtime_ns for file in cache.glob("*/tokens.bin")] == [made]
    tokens.write_bytes(b"cut short")
    assert text_of(load(write("a.txt", TEXT))) == TEXT


def test_a_large_files_digest_is_remembered_until_it_changes(write, monkeypatch):
    monkeypatch.setattr(caching, "_CACHE_DIGEST_ABOVE_BYTES", 10)
    path = write("a.txt", TEXT)
    load(path)
    with monkeypatch.context() as patch:
        patch.delattr(caching, "_hash")
        assert text_of(load(path)) == TEXT
    assert text_of(load(write("a.txt", TEXT + "more"))) == TEXT + "more"


def test_a_failed_build_leaves_nothing(write, cache):
    path = write("a.txt", TEXT)

    def fill_the_disk(folder):
        (folder / "half").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def edit_the_source(folder):
        write("a.txt", "changed")
        return {}

    for build, message in ((fill_the_disk, "No space left.*ACCEL_CACHE"), (edit_the_source, "changed while")):
        with pytest.raises(DataError, match=message):
            caching.cached([path], ["recipe"], build)
        assert [entry for entry in cache.iterdir() if entry.is_dir()] == []


def test_processes_share_one_build_and_need_no_torch(write):
    script = """
import pathlib, sys, time
import accel.launchers.data.dataset
from accel.launchers.data.cache import cached
def build(folder):
    print("built")
    time.sleep(0.5)
    return {"answer": 42}
print(cached([pathlib.Path(sys.argv[1])], ["slow"], build)[1]["answer"], "torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, write("a.txt", TEXT)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(rank.communicate()[0] for rank in ranks) == ["42 False\n", "built\n42 False\n"]


def megatron(write, name, documents, dtype):
    lengths = np.array([*map(len, documents)], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack(
        "<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(lengths) + 1
    )
    write(
        f"{name}.idx", header + lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1).tobytes()
    )
    return write(f"{name}.bin", np.concatenate(documents).astype(dtype).tobytes())


@pytest.mark.parametrize(("dtype", "largest"), [("<u2", 50_000), ("<i4", 100_000)])
def test_megatron_files_by_any_of_their_names(write, tmp_path, dtype, largest):
    path = megatron(write, "web_text_document", [[1, 2, 3], [largest, 5]], dtype)
    for name in (path, path.with_suffix(".idx"), path.with_suffix(""), tmp_path):
        data = load(name)
        assert ids_of(data.text["train"]) == [1, 2, 3, largest, 5]
        assert data.tokenizer.vocab_size == largest + 1


def test_flat_files_are_joined_and_split(write, tmp_path):
    paths = [write(f"{n}.bin", np.arange(n * 150, n * 150 + 150, dtype="<u2").tobytes()) for n in range(2)]
    data = load(*paths, split=(1, 1, 1))
    assert ids_of(data.text["valid"]) == list(range(100, 200))
    save_tokenizer(data.tokenizer, tmp_path)
    assert load_tokenizer(tmp_path).encode("7 299") == [7, 299]
    assert load(paths[0]).tokenizer.name == "bytes"


def test_bad_token_files(write):
    flat = write("flat.bin", np.arange(300, dtype="<u2").tobytes())
    megatron(write, "cut", [[1, 2, 3]], "<u2")
    write("old.idx", b"TNTIDX\0\0")
    for paths, tokenizer, message in [
        ([flat], "bytes", "holds the token id 299"),
        ([flat], "chars", "needs text"),
        ([flat, write("a.txt", TEXT)], None, "mixes token files"),
        ([write("odd.bin", b"abc")], None, "not a flat file"),
        ([write("wide.bin", np.arange(1, 300, dtype="<i4").tobytes())], None, "32-bit"),
        ([write("cut.bin", b"ab")], None, "has 2 bytes, but cut.idx describes 6"),
        ([write("old.bin", b"ab")], None, "not a version 1 Megatron index"),
        ([megatron(write, "negative", [[1, -2]], "<i4")], None, "negative"),
        ([write("empty.bin", b"")], None, "is empty"),
    ]:
        with pytest.raises(DataError, match=message):
            load(*paths, tokenizer=tokenizer)


IDS = np.minimum(np.random.default_rng(0).zipf(1.2, 4000), 50_000)


@pytest.mark.parametrize(
    ("ids", "token_type"),
    [
        (IDS, "int64"),
        (IDS[:20] % 60 + 1, "int64"),
        (IDS * 2, "uint32"),
        (np.frombuffer(TEXT.encode() * 4, "u1"), "uint8"),
        (np.frombuffer(b"To be, or not to be, that is the question." * 2, "u1"), "uint8"),
        (np.random.default_rng(0).integers(0, 4, 4000), "uint8"),
    ],
)
def test_ids_of_another_width_are_refused_until_it_is_named(write, ids, token_type):
    path = write("a.bin", ids.astype(token_type).tobytes())
    with pytest.raises(DataError, match=f"--token-type {token_type.replace('uint32', 'int32')}"):
        load(path)
    assert ids_of(load(path, token_type=token_type).text["train"]) == ids.tolist()


@pytest.mark.parametrize("vocabulary", [2, 65, 256, 300, 5000, 50_257, 65_536])
def test_uint16_ids_are_never_taken_for_another_width(write, vocabulary):
    for ids in (IDS % vocabulary, np.random.default_rng(0).integers(0, vocabulary, 4000)):
        assert ids_of(load(write("a.bin", ids.astype("<u2").tobytes())).text["train"]) == ids.tolist()


@pytest.mark.parametrize(("magic", "dtype"), [((20240520, 1), "<u2"), ((20240801, 7), "<u4")])
def test_llm_c_files_are_read_without_their_header(write, magic, dtype):
    content = struct.pack("<3i", *magic, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()
    assert ids_of(load(write("a.bin", content)).text["train"]) == IDS.tolist()
    with pytest.raises(DataError, match="header lists 4,000 ids"):
        load(write("a.bin", content[:-4]))


def test_nanogpts_characters_train_as_bare_ids(write, tmp_path):
    for name, ids in (("train", IDS % 65), ("val", IDS[:50] % 65)):
        write(f"{name}.bin", ids.astype("<u2").tobytes())
    write("meta.pkl", f"cos\nmkdir\n(V{tmp_path}/unpickled\ntR.")
    write("prepare.py", "print()")
    for data in (load(tmp_path / "train.bin"), load(tmp_path)):
        assert (data.tokenizer.vocab_size, len(data.text["train"])) == (65, 4000)
        assert "ids have no text" in data.notes[-1]
    assert len(data.text["valid"]) == 50 and not (tmp_path / "unpickled").exists()


def test_more_shards_than_a_process_may_open(write, tmp_path):
    for number in range(200):
        write(f"{number}.bin", np.array([number, 300], "<u2").tobytes())
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 50, usual[1]))
    try:
        assert ids_of(load(tmp_path).text["train"])[::2] == list(range(200))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_a_token_file_that_changes_under_a_run_is_named(write):
    content = IDS.astype("<u2").tobytes()
    path = write("a.bin", content)
    tokens = load(path).text["train"]
    os.utime(path, (1, 1))
    assert ids_of(tokens) == IDS.tolist()
    for change in (lambda: write("a.bin", content[::-1]), lambda: os.truncate(path, 10), path.unlink):
        change()
        with pytest.raises(DataError, match=r"a\.bin .* checkpoints are intact"):
            ids_of(tokens)


@pytest.mark.parametrize("remembered_above", [10, 2**26])
def test_a_zeroed_cache_is_rebuilt(write, cache, monkeypatch, remembered_above):
    monkeypatch.setattr(caching, "_CACHE_DIGEST_ABOVE_BYTES", remembered_above)
    path = write("a.txt", TEXT)
    load(path)
    (tokens,) = cache.glob("*/tokens.bin")
    time.sleep(0.02)  # A file's times are no finer than the system's tick.
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert text_of(load(path)) == TEXT


def test_the_cache_evicts_the_longest_unused_but_nothing_in_use(write, cache, monkeypatch):
    def load_letter(letter):
        time.sleep(0.02)
        return load(write(f"{letter}.txt", letter * 10_000))

    def held():
        return "".join(sorted(file.read_text()[0] for file in cache.glob("*/tokens.bin")))

    monkeypatch.setenv("ACCEL_CACHE_GB", "35e-6")
    live = load_letter("a")
    for letter in "bcbd":
        load_letter(letter)
    assert held() == "abd"
    monkeypatch.setenv("ACCEL_CACHE_GB", "0")
    load_letter("e")
    assert held() == "ae" and text_of(live) == "a" * 10_000
    del live
    load_letter("f")
    assert held() == "f"
    monkeypatch.setenv("ACCEL_CACHE_GB", "lots")
    with pytest.raises(SettingsError, match="ACCEL_CACHE_GB is a number"):
        load_letter("f")
