import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import SettingsError
from accel.plan.jsonfile import MAX_BYTES, MAX_DEPTH, parse_json, read_json
from accel.plan.resolve import resolve
from accel.plan.values import FIELDS
from tests.plan.facts import plan, said

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('ab/*#",]}\\ \n', max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('a/#",', max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


def write(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder / name)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"lr": float("nan")}, "--lr takes a finite number"),
        ({"clip": float("inf")}, "--clip takes a finite number"),
        ({"lr": -1}, "at least 0"),
        ({"lr": "3e-4"}, "without quotes"),
        ({"batch": True}, "--batch takes a whole number, not True"),
        ({"zero": True}, "--zero takes a whole number"),
        ({"batch": 2.5}, "whole number"),
        ({"batch": 0}, "at least 1"),
        ({"seed": 10**5000}, "beyond 64 bits"),
        ({"compile": 1}, "true or false"),
        ({"dropout": 1}, "below 1"),
        ({"betas": (0.9,)}, r"2 numbers \(B1 B2\)"),
        ({"betas": (0.9, 1.0)}, "below 1"),
        ({"split": (0, 1, 1)}, "nothing to train on"),
        ({"zero": 4}, "one of 0, 1, 2, 3"),
        ({"engine": "fdsp"}, "Did you mean 'fsdp'"),
        ({"tracker": ["wanb"]}, "Did you mean 'wandb'"),
        ({"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ({"out": ""}, "takes some text"),
        ({"micro_batch": 2, "micro-batch": 4}, "given twice"),
    ],
)
def test_bad_values_are_refused_by_name(bad, message):
    with pytest.raises(SettingsError, match=message):
        resolve(bad)


def test_values_take_their_settings_own_type():
    made = resolve(
        {
            "from": Path("a"),
            "data": "x.txt",
            "steps": 1e3,
            "batch": numpy.int64(4),
            "lr": 1,
            "betas": [0.8, 0.9],
            "precision": " BF16",
            "offload": True,
            "zero": None,
        }
    ).settings
    found = (made.from_, made.data, made.steps, made.batch, made.lr, made.betas, made.precision, made.offload)
    assert repr(found) == "('a', ('x.txt',), 1000, 4, 1.0, (0.8, 0.9), 'bf16', 'optimizer')"
    assert made.zero is None


def test_precedence_is_flags_deepspeed_config_defaults(tmp_path):
    deepspeed = write(tmp_path, "ds.json", {"gradient_clipping": 0.3, "train_batch_size": 16})
    config = {"clip": 0.5, "batch": 4, "seed": 7, "precision": "bf16", "deepspeed-config": deepspeed}
    made = plan(
        config=write(tmp_path, "run.json", config), batch=8, defaults={"seed": 1, "steps": 9, "clip": 2}
    )
    assert (made.batch, made.clip, made.seed, made.steps, made.precision) == (8, 0.3, 7, 9, "bf16")
    assert "--batch won over train_batch_size in ds.json (16)" in said(made)
    assert "gradient_clipping in ds.json won over clip in" in said(made)
    assert "seed" not in said(made)


def test_a_setting_that_the_caller_ignores_is_named():
    request = resolve({"out": "run", "lr": 0.1}, unused=("run",))
    assert [note.split()[0] for note in request.notes] == ["--out"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[1]", "not an object"),
        ('{"lr": 1, "lr": 2}', "'lr' twice"),
        ('{"lr": NaN}', "finite number"),
        ('{"lr": 1e999}', "finite number"),
        ('{"batch": ' + "9" * 5000 + "}", "whole number"),
        ('/* a\nb */ {"lr": 1\n"clip": 1}', "line 3"),
        ('{"lr": 1} /* open', "line 1"),
        ('{"lr": 1}\n}', "line 2, has a stray }"),
        ('{"learning": 1}', "Unknown setting 'learning' in"),
        ('{"\\u001b[2J": 1}', r"'\\x1b\[2J'"),
        ('{"config": "other.json"}', "do not chain"),
        ('{"zero_optimization": {}}', "Pass it as --deepspeed-config"),
        ('{"a":' + "[" * MAX_DEPTH + "]" * MAX_DEPTH + "}", "32 levels"),
        (" " * MAX_BYTES + "{}", "limit of 1,000,000 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_config_files(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        resolve({"config": write(tmp_path, "run.json", text)})


def test_a_missing_config_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"nowhere\.json"):
        resolve({"config": tmp_path / "nowhere.json"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(tmp_path, encoding, ending):
    text = '// café\n{ # a\n"out": "é//b#,}", /* "c":\n 1, */\n"betas": [0.5, 0.75,], // d\n}\n'
    (tmp_path / "run.json").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_json(tmp_path / "run.json") == {"out": "é//b#,}", "betas": [0.5, 0.75]}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(JSON)
def test_comments_and_trailing_commas_change_nothing(value):
    clean = json.dumps({"key": value}, indent=1)
    lines = [line if line.endswith(("[", "{", ",")) else line + "," for line in clean.splitlines()[:-1]]
    untidy = ' /* " */ // ]\n'.join([*lines, "}"])
    assert json.dumps(parse_json(untidy, "file"), indent=1) == clean


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(sorted(set(FIELDS) - {"config", "deepspeed_config"})), JSON)
def test_any_value_is_refused_or_stays_valid(name, value):
    with contextlib.suppress(SettingsError):
        once = getattr(resolve({name: value}).settings, name)
        json.dumps(once, allow_nan=False)
        assert getattr(resolve({name: once}).settings, name) == once


def test_planning_loads_no_torch():
    code = "import sys, accel.plan.memory, accel.plan.planner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
