import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accel.errors import SettingsError
from accel.plan.configfile import read_config
from accel.plan.ds_config.reader import read_deepspeed_config
from accel.plan.resolve import resolve

FLAGS = {"lr": 3e-4, "steps": 10_000, "betas": (0.9, 0.95), "out": "2024-01-01", "tf32": True, "seed": 10}
YAML = "lr: 3e-4\nsteps: 10_000\nbetas:\n  - .9\n  - 0.95\nout: 2024-01-01\ntf32: yes\nseed: 010\nclip:\n"
TOML = '# mine\nlr = 3e-4\nsteps = 10_000\nbetas = [0.9, 0.95]\nout = "2024-01-01"\ntf32 = true\nseed = 10\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", YAML), ("a.json", "---\n" + YAML), ("a.toml", TOML), ("a.cfg", TOML)]
)
def test_yaml_and_toml_give_what_the_flags_give(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    config = {"config": str(tmp_path / name)}
    assert resolve(config).settings == resolve({**FLAGS, **config}).settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", "key 'lr' twice"),
        ("lr = 1\nlr = 2\n", "not TOML.*line 2"),
        ("lr: 1\n\tseed: 2", "line 2, is not plain YAML"),
        ("lr: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias"),
        ("lr: " + "[" * 5000, "levels deep"),
        ("lr = " + "[" * 5000, "not TOML"),
        ("- lr", "not settings"),
        ("lrr: 1", "Did you mean 'lr'"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "a.yml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        resolve({"config": tmp_path / "a.yml"})


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"a:= \n[]{}\"'&*?-1,#", "!!int ", "!!bool ", "!!map "]), max_size=12))
def test_any_text_is_read_or_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("lr: " + "".join(pieces))
    try:
        assert "lr" in read_config(str(path))
    except SettingsError as error:
        assert "any.yaml" in str(error)


def test_a_scripts_own_deepspeed_key_is_noted_and_a_slip_is_refused():
    own = {"cuda_visible_devices": "0", "model_name": "x", "max_seq_length": 5, "train_data": "a"}
    assert read_deepspeed_config(own).no_effect.keys() == own.keys()
    for slip in ({"fp_16": {}}, {"Train_Batch_Size": 1}, {"stage": 3}, {"fp16": {"mine": 1}}):
        with pytest.raises(SettingsError, match="Unknown key"):
            read_deepspeed_config(slip)
