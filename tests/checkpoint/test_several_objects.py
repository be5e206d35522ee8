"""`accel.save` and `accel.load`, wrappers, frozen weights, and state of any shape without pickle."""

import json
from collections import Counter, OrderedDict, deque

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.swa_utils import AveragedModel

import accel
from accel.checkpoint import values
from accel.errors import CheckpointError
from accel.torch_internals import FSDP_MIXES_DTYPES

ROWS = torch.arange(24.0).view(8, 3).sin()
FP32 = {"precision": "fp32", "backend": "cpu"}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))


def loss_of(model, rows):
    return (model(rows).float() - 1).square().mean()


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def round_trip(value):
    tensors = {}
    stored = json.dumps(values.encode(value, "value", tensors.__setitem__), allow_nan=False)
    return values.decode(json.loads(stored), tensors.__getitem__)


KEYS = st.none() | st.booleans() | st.integers() | st.text("$a'[]", max_size=3) | st.binary(max_size=2)
LEAVES = KEYS | st.floats() | st.integers(0, 99).map(torch.tensor)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)
    )
)
def test_any_nesting_comes_back_as_it_was(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        *(Counter({3: 1}), OrderedDict(a=1), deque([1], 4), {1}, torch.Size([2]), torch.bfloat16),
        *(
            torch.device("cpu"),
            numpy.arange(6, dtype=">u2").reshape(2, 3).T,
            numpy.float64(0.1),
            numpy.zeros(0),
        ),
    ],
    ids=repr,
)
def test_other_usual_values_come_back_as_they_were(value):
    assert repr(round_trip(value)) == repr(value)


def gan(seed):
    generator, critic = (accel.prepare(net(seed + offset), lr=0.01, **FP32) for offset in (0, 1))
    copy = AveragedModel(net(seed))
    return {"generator": generator, "critic": critic, "ema": generator.ema(0.5), "copy": copy, "box": Box({})}


def train(objects, steps):
    generator, critic = objects["generator"], objects["critic"]
    for _ in range(steps):
        critic.train_step(ROWS, loss_of)
        loss = generator.train_step(ROWS, lambda model, rows: loss_of(critic.model, model(rows)))
        objects["copy"].update_parameters(generator.model)
        objects["box"].state = {"last": loss}
    return {name: one.state_dict() for name, one in objects.items()}


def test_two_engines_with_dropout_and_their_averages_resume_exactly(tmp_path):
    first, second = gan(0), gan(5)
    train(first, 2)
    accel.save(tmp_path / "saved", first, extra={"epoch": 3})
    assert accel.load(tmp_path / "saved", second) == {"epoch": 3}
    assert torch.equal(second["box"].state["last"], first["box"].state["last"])
    torch.testing.assert_close(train(second, 2), train(first, 2), atol=0, rtol=0)


def test_the_model_computes_with_the_average_only_inside_applied():
    engine = accel.prepare(net(), lr=0.1, precision="fp16-master", backend="cpu", initial_loss_scale=8)
    ema = engine.ema(0.9)
    engine.train_step(ROWS, loss_of)
    expected, before = net(), engine.eval_step(ROWS, loss_of)
    expected.load_state_dict(ema.state_dict())
    with ema.applied():
        averaged = engine.eval_step(ROWS, loss_of)[0]["loss"]
    assert averaged == pytest.approx(loss_of(expected.eval(), ROWS).item(), rel=0.01)
    assert (
        averaged != pytest.approx(before[0]["loss"], rel=0.05) and engine.eval_step(ROWS, loss_of) == before
    )


def test_a_refused_load_changes_nothing(tmp_path):
    first, second = gan(0), gan(5)
    accel.save(tmp_path / "saved", first)
    before = second["generator"].state_dict()
    for wrong, said in (
        ({"copy": AveragedModel(nn.Linear(1, 1))}, "another model"),
        ({"teacher": Box()}, "no 'teacher'"),
        ({"critic": Box()}, "not an object's"),
    ):
        with pytest.raises(CheckpointError, match=said):
            accel.load(tmp_path / "saved", second | wrong)
    with pytest.raises(CheckpointError, match="Name them"):
        second["generator"].load(tmp_path / "saved")
    torch.testing.assert_close(second["generator"].state_dict(), before, atol=0, rtol=0)


def test_a_refused_save_leaves_the_earlier_checkpoint(tmp_path):
    engine, path = accel.prepare(net(), **FP32), tmp_path / "saved"
    accel.save(path, {"engine": engine, "model": engine.model, "optimizer": engine.optimizer})
    engine.train_step(ROWS, loss_of)
    for objects, said in (
        ({"engine": engine, "box": Box({"hooks": [print]})}, r"box\['hooks'\]\[0\] cannot be saved"),
        ({"engine": engine, "epoch": 3}, "extra="),
        ({"model": engine.model}, "Pass the engine"),
        (engine, "in a dict"),
    ):
        with pytest.raises(CheckpointError, match=said):
            accel.save(path, objects)
    engine.load(path)
    assert engine.steps == 0 and [entry.name for entry in tmp_path.iterdir()] == ["saved"]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows):
        return self.inner(rows)


def compiled_inside(model):
    model[0] = torch.compile(model[0], backend="eager")
    return model


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="eager"),
    "own": Wrapper,
    "inner": compiled_inside,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_loads_with_and_without_a_wrapper(wrapper, tmp_path):
    def start(wrap):
        return accel.prepare(wrap(net()[::3]), lr=0.1, **FP32)

    plain, wrapped, expected = (
        start(lambda model: model),
        start(WRAPPERS[wrapper]),
        start(lambda model: model),
    )
    for engine, other in ((plain, wrapped), (wrapped, plain), (plain, wrapped)):
        assert engine.train_step(ROWS, loss_of) == expected.train_step(ROWS, loss_of)
        engine.save(tmp_path / "saved")
        other.load(tmp_path / "saved")


def lora(seed=0):
    import peft

    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(3, 300), nn.LayerNorm(300), nn.Linear(300, 300)).bfloat16()
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"]))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("engine_name", ["single", "fsdp"] if FSDP_MIXES_DTYPES else ["single"])
def test_a_peft_models_base_keeps_its_dtype_and_is_not_stored(engine_name, precision, tmp_path):
    first, second, other = (
        accel.prepare(lora(seed), engine=engine_name, precision=precision, backend="cpu")
        for seed in (0, 0, 1)
    )
    first.train_step(ROWS.bfloat16(), loss_of)
    for name, parameter in first.model.named_parameters():
        expected = torch.float32 if "lora" in name else torch.bfloat16
        assert parameter.dtype == first.state_dict()[name].dtype == expected
    first.save(tmp_path / "adapter")
    first.save(tmp_path / "whole", frozen=True)
    sizes = [
        sum(file.stat().st_size for file in (tmp_path / name).iterdir()) for name in ("adapter", "whole")
    ]
    assert sizes[0] < 40_000 and 180_000 < sizes[1] < 230_000
    with pytest.raises(CheckpointError, match="other values"):
        other.load(tmp_path / "adapter")
    second.load(tmp_path / "adapter")
    other.load(tmp_path / "whole")
    assert len({float(one.train_step(ROWS.bfloat16(), loss_of)) for one in (first, second, other)}) == 1
