"""Summaries, their comparison and their file, on tensors whose true distances are known."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import DataError
from accel.rehearsal import recording
from accel.rehearsal.compare import Comparison
from accel.rehearsal.trace import Value
from accel.rehearsal.watching.summaries import summarise


def noise(seed, size=3000):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def value(kind, name, error=0.0, precision="fp32", **facts):
    return Value(
        kind, name, 0, name, "train.py", 1, summarise(noise(0) + error * noise(1)), precision, **facts
    )


@pytest.mark.parametrize("size", [1, 7, 1021, 5000, 300_000])
def test_summaries_estimate_the_distance_between_tensors(size):
    for seed in range(20):
        x, gap = noise(seed, size), noise(seed + 99, size) / 100
        assert 0.25 < summarise(x).distance(summarise(x + gap)) / gap.norm() < 2.5


def test_a_summary_notices_order_and_counts_infinite_values_apart():
    x = noise(0)
    assert summarise(x).distance(summarise(x.flip(0))) > x.norm() / 3
    masked, lowest = (x.masked_fill(x > 1, fill) for fill in (-torch.inf, torch.finfo().min))
    assert summarise(masked) == summarise(lowest) and summarise(masked).extreme == (x > 1).sum()


def pass_with(inner=0.0, block=0.0, later=0.0, gradient=0.0, precision="fp32"):
    return [
        value("call", "inner", inner, precision),
        value("output", "block", block, precision, depth=1, first_inside=0),
        value("call", "later", later, precision),
        value("weight gradient", "gradient", gradient, precision),
    ]


@pytest.mark.parametrize(
    ("errors", "first"),
    [
        ({}, None),
        ({"inner": 1, "later": 1}, None),
        ({"inner": 0.1, "block": 0.1, "later": 0.1, "gradient": 0.1}, "inner"),
        ({"inner": 1, "later": 0.1, "gradient": 0.1}, "later"),
        ({"gradient": 0.02}, "gradient"),
        ({"block": 0.01, "gradient": 0.02, "precision": "bf16"}, None),
        ({"block": 0.5, "gradient": 1, "precision": "bf16"}, "block"),
    ],
)
def test_the_first_difference_that_reaches_a_result_is_named(errors, first):
    difference = Comparison(pass_with(**errors), pass_with()).first_difference()
    assert (difference and difference.value.name) == first


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "run.jsonl"
    data, *rest = pass_with()
    trace = [data, *(replace(each, trained=True, inputs=[number]) for number, each in enumerate(rest))]
    recording.write(path, recording.Recording("cuda", "H100", 3, None, {"0": trace}))
    return path


def test_a_recording_leaves_out_what_no_weight_has_entered(recorded):
    trace = recording.read(recorded).traces["0"]
    assert [(each.name, each.inputs) for each in trace] == [("block", []), ("later", [0]), ("gradient", [1])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recording_that_has_been_through_windows_reads_the_same(recorded, tmp_path, encoding):
    (tmp_path / "copy").write_bytes((recorded.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert recording.read(tmp_path / "copy") == recording.read(recorded)


def test_a_recording_that_is_cut_short_is_refused(recorded, tmp_path):
    (tmp_path / "copy").write_text("".join(recorded.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(DataError, match="2 of its 3 values"):
        recording.read(tmp_path / "copy")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.data(),
    st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3),
)
def test_an_altered_recording_is_compared_or_refused(recorded, data, junk):
    rows = [json.loads(line) for line in recorded.read_text().splitlines()]
    fields = data.draw(st.sampled_from([*rows, *(row["summary"] for row in rows[1:])]))
    fields[data.draw(st.sampled_from(sorted(fields)))] = junk
    altered = recorded.with_name("altered")
    altered.write_text("\n".join(map(json.dumps, rows)))
    try:
        traces = recording.read(altered).traces
    except DataError as error:
        assert "altered" in str(error)
    else:
        comparison = Comparison(pass_with(gradient=1), traces.get("0", []))
        assert comparison.first_difference() is None or comparison.compared
