import json
import sys

import pandas
import pyarrow
import pytest
from pyarrow import feather, parquet

from accel.errors import DataError, SettingsError
from accel.launchers.data.dataset import PARTS
from tests.data.helpers import SAVED_AS, load, rows_of, text_of

ROWS = [("A café, “fine”", "pos"), ("two\nlines", "neg"), ("third", "pos")]
FRAME = pandas.DataFrame(ROWS, columns=["text", "label"])
JSON_LINES = FRAME.to_json(orient="records", lines=True)


def write_stream(path):
    table = pyarrow.Table.from_pandas(FRAME)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "a.parquet": FRAME.to_parquet,
    "row groups.pq": lambda path: FRAME.to_parquet(path, row_group_size=2, compression="zstd"),
    "categories.parquet.gz": FRAME.astype("category").set_axis(list("xyz")).to_parquet,
    "header case.txt": FRAME.rename(columns=str.title).to_parquet,
    "bytes.parquet": FRAME.map(str.encode).to_parquet,
    "windows lines.parquet": FRAME.map(lambda cell: cell.replace("\n", "\r\n")).to_parquet,
    "a.feather": lambda path: feather.write_feather(FRAME, path, chunksize=2),
    "stream.arrow": write_stream,
    "a.jsonl.00": lambda path: path.write_text(JSON_LINES),
    "a.jsonlines": lambda path: path.write_text(JSON_LINES),
    "xaa": lambda path: path.write_text(JSON_LINES, "utf-16"),
    "packed": lambda path: path.write_bytes(SAVED_AS["zstd in two frames"](JSON_LINES)),
    "array.txt": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "a.csv.xz": FRAME.to_csv,
    "titled.txt": lambda path: path.write_text(
        "Reviews, spring 2024\n" + FRAME.to_csv().replace(",label", ", label ")
    ),
    "export.dat": FRAME.to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_is_known_by_its_content(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert rows_of(load(tmp_path / name, task="classify")) == ROWS
    assert text_of(load(tmp_path / name)) == "\n".join(FRAME.text)


@pytest.mark.parametrize(
    "text",
    ["{a brace opens this\n", "text, and more\nof it, too\n", "text\nis all\n", '{"text": "a"}\nprose\n'],
)
def test_prose_that_starts_like_a_table_stays_prose(write, text):
    data = load(write("a.txt", text))
    assert (text_of(data), data.notes) == (text, [])


def test_records_without_the_text_column_are_text_with_a_note(write):
    assert "--text-column" in load(write("a.txt", '{"body": "a"}\n')).notes[0]


def test_a_folder_saved_by_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["pos", "neg"])
    )
    labels = {"train": [0, 1, 0], "validation": [1, 1, 1], "test": [-1, -1, -1]}
    parts = {
        part: datasets.Dataset.from_dict({"text": list(FRAME.text), "label": numbers}, features)
        for part, numbers in labels.items()
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path, num_shards=dict.fromkeys(parts, 2))
    datasets.load_from_disk(tmp_path).filter(bool)
    assert list(tmp_path.glob("train/cache-*.arrow"))
    for given in (tmp_path, tmp_path / "*"):
        data = load(given, task="classify")
        assert [rows_of(data, part) for part in PARTS] == [ROWS, [(text, "neg") for text, _ in ROWS], []]
    assert rows_of(load(tmp_path / "train", task="classify")) == ROWS
    datasets.Dataset.from_dict({"text": []}).save_to_disk(tmp_path / "train/nothing")
    assert text_of(load(tmp_path / "train")) == "\n".join(FRAME.text)
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(DataError, match="lacks data-0000"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "stream.arrow"])
def test_a_file_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match=f"{name} is a damaged"):
        load(path)


@pytest.mark.parametrize(("content", "message"), [("", "is a damaged"), ("<html>\n", "no column is called")])
def test_a_failed_download_is_not_trained_on(write, content, message):
    FRAME.to_parquet(write("a.parquet", b""))
    with pytest.raises(DataError, match=rf"b\.parquet.*{message}"):
        load(write("b.parquet", content).parent)


def test_a_page_that_fails_its_checksum_is_named(tmp_path):
    FRAME.to_parquet(path := tmp_path / "a.parquet", compression=None, write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"third", b"thirt", 1))
    with pytest.raises(DataError, match=r"a\.parquet is a damaged"):
        load(path)


def test_a_missing_label_is_named_in_every_format(write, tmp_path):
    records = [{"text": "a", "label": 1.0}, {"text": "b", "label": float("nan")}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for path, where in (
        (write("a.jsonl", "\n".join(map(json.dumps, records))), "line 2"),
        (write("a.csv", "text,label\na,1\nb,NaN"), "line 3"),
        (tmp_path / "a.parquet", "row 2"),
    ):
        with pytest.raises(DataError, match=f"{where}: .* label is missing"):
            load(path, task="classify")
    with pytest.raises(DataError, match="no column is called 'body'; there are 'text', 'label'"):
        load(tmp_path / "a.parquet", text_column="body")


@pytest.mark.parametrize(("name", "extra"), [("a.parquet", "parquet"), ("packed", "zstd")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, extra):
    WRITERS[name](tmp_path / name)
    for module in ("pyarrow", "backports.zstd", "compression.zstd"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SettingsError, match=rf"pip install 'accel-hal\[{extra}\]'"):
        load(tmp_path / name)
