import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import DataError
from accel.launchers.data.tables import read_table
from accel.textfiles import TextFile
from tests.data.helpers import SAVED_AS, load, rows_of, text_of

ROWS = [("A café, “fine”; 5 €", "pos"), ('He said "no"', "neg"), ("two\nlines", "pos"), ("a|b\tc", "neg")]


def table(rows=ROWS, header=("text", "label"), separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def objects(rows=ROWS, text="text", label="label"):
    return [{text: row[0], label: row[1]} for row in rows]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


LAYOUTS = {
    "semicolons.csv": table(separator=";"),
    "tabs.tsv": table(separator="\t"),
    "tabs.csv": table(separator="\t"),
    "unicode text.txt": table(separator="\t"),
    "pipes.csv": table(separator="|"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header case.CSV": table(header=(" Text", "LABEL ")),
    "title.csv": "Reviews, spring\n\nExported today,\n" + table(),
    "hint.csv": "sep=;\n" + table(separator=";"),
    "blank rows.csv": table([(), ROWS[0], ("", ""), *ROWS[1:], (), ()]),
    "other columns.csv": table(
        [(n, row[1], row[0], "") for n, row in enumerate(ROWS)], ("", "label", "text", "")
    ),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "lines.jsonl": json_lines(objects()),
    "key case.jsonl": "\n" + json_lines(objects(text="Text", label="LABEL")).replace("}\n", "}\n\n"),
    "array.json": json.dumps(objects(), indent=2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_clean_files_run(write, name):
    data = load(write(name, LAYOUTS[name]), task="classify")
    assert rows_of(data) == ROWS
    clean = load(write("clean.csv", table()), task="classify")
    assert data.identity["data"]["sha256"] == clean.identity["data"]["sha256"]


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_encoding_gives_the_same_rows(write, way):
    for name in ("semicolons.csv", "lines.jsonl"):
        assert rows_of(load(write(name, SAVED_AS[way](LAYOUTS[name])), task="classify")) == ROWS


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.text('ab,;|\t"\n ', max_size=6)] * 2), max_size=5), st.sampled_from(",;|\t"))
def test_reads_whatever_the_csv_module_writes(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(table(rows, separator=separator))
    stripped = [[cell.strip() for cell in row] for row in rows]
    assert [cells for _, cells in read_table(TextFile(path), ["text", "label"])] == [*filter(any, stripped)]


def test_a_tsv_that_quotes_nothing_keeps_its_rows_apart(write):
    rows = [('"an open quote', "0"), ('ends here"', "1"), ('"quoted" word', "0")]
    path = write("a.tsv", "text\tlabel\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert rows_of(load(path, task="classify")) == rows


def test_columns_can_be_named(write):
    path = write("a.csv", table(header=("Review Text", "stars")))
    assert rows_of(load(path, task="classify", text_column="review_text", label_column="stars")) == ROWS


def test_a_table_is_running_text_for_lm(write):
    assert text_of(load(write("a.csv", table()), tokenizer="chars")) == "\n".join(text for text, _ in ROWS)


def test_rows_without_text_are_left_out_and_counted(write):
    data = load(write("a.jsonl", json_lines(objects([(None, "pos"), *ROWS, (" ", "neg")]))), task="classify")
    assert rows_of(data) == ROWS
    assert data.notes == ["Rows left out because they have no text: 2."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\ntexts,label\na,1\n", "line 2: no column is called 'text'.*--text-column.*'texts'"),
        ("a.csv", "text,class\na,1\n", "line 1: no column is called 'label'.*--label-column"),
        ("a.csv", "text,text,label\na,b,1\n", "line 1: 2 columns are called 'text'"),
        ("a.csv", 'text,label\n"a\nb",1\nwell, no,0\n', "line 4: 3 cells"),
        ("a.csv", "text,label\na,1\nb\n", "line 3: 1 cells"),
        ("a.csv", 'text,label\na,1\n"open,0\nb,1\n', "line 3: a quoted cell does not end"),
        ("a.csv", "text,label\na,1\nb,\n", "line 3: 'label' is empty"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\na,1\nb,1\n", "has the label '1'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "la', "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n\n["b", 0]\n', "line 3: not a JSON object"),
        ("a.jsonl", '{"messages": []}', "line 1: no column is called 'text'.*--task chat"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: 'label' holds a list"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}\n', "line 1: .* half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: .*nested too deeply"),
        ("a.json", '[\n{"text": "a", "label": 1},\n{"text": "b"}]', "line 3: no column is called 'label'"),
        ("a.json", '[\n{"text": "a", "label": 1},\n', "line 2: not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_table_is_named_with_line_and_cause(write, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load(write(name, content), task="classify")


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_streamed(write, monkeypatch, indent):
    records = [{"text": f"é [{number}], " * (number % 9), "label": number} for number in range(200)]
    text = json.dumps(records, indent=indent, ensure_ascii=False)
    monkeypatch.setattr("accel.textfiles._BLOCK", 61)
    for module in ("accel.textfiles", "accel.launchers.data.tables"):
        monkeypatch.setattr(f"{module}.MAX_LINE", 500)
    assert list(read_table(TextFile(write("a.json", text + "\n" * 99)), ["text", "label"])) == [
        (2 + 4 * row["label"] if indent else 1, [row["text"], str(row["label"])]) for row in records
    ]
    with pytest.raises(DataError, match=f"line {404 if indent else 1}: not valid JSON"):
        list(read_table(TextFile(write("a.json", text.replace(": 100", ": ?"))), ["text"]))


def labelled(write, values, task):
    return load(write("a.csv", table([("x", value) for value in values], separator=";")), task=task)


@pytest.mark.parametrize(
    ("values", "scores"),
    [
        (["1.5", "-2", "1e2", ".25"], [1.5, -2, 100, 0.25]),
        (["1,5", "−2", "1.234,5", "1,250", "1.250"], [1.5, -2, 1234.5, 1.25, 1250]),
        (["1,250", "1,234.5"], [1250, 1234.5]),
        (["1\u202f234,5", "0,125"], [1234.5, 0.125]),
        (["1.250", "3"], [1.25, 3]),
    ],
)
def test_scores_as_people_write_them(write, values, scores):
    assert [score for _, score in rows_of(labelled(write, values, "regress"))] == scores


@pytest.mark.parametrize(
    "values", [["3", "1,250"], ["1.5", "2,5"], ["1", "nan"], ["1", "1e99"], ["1", "n/a"]]
)
def test_unclear_scores_are_refused(write, values):
    with pytest.raises(DataError, match=f"line 3: the label '{values[1]}'"):
        labelled(write, values, "regress")


def test_classes_are_sorted_and_spellings_merged_aloud(write):
    assert labelled(write, ["10", "2.0", "2", "-1"], "classify").labels == ("-1", "2", "10")
    data = labelled(write, ["pos", "Neg", "POS", "pos.", "ｐｏｓ"], "classify")
    assert [label for _, label in rows_of(data)] == ["pos", "Neg", "pos", "pos", "pos"]
    assert data.notes == ["The labels 'pos', 'POS', 'pos.', 'ｐｏｓ' count as one class."]


def test_a_file_sorted_by_label_gets_a_note(write):
    assert "sorted by label" in labelled(write, ["a"] * 20 + ["b"] * 20, "classify").notes[0]
    assert labelled(write, ["a", "b"] * 20, "classify").notes == []
