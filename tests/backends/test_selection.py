import subprocess
import sys

import pytest
import torch

import accel
from accel.backends import accelerator_for, selection
from accel.backends.cpu import CpuAccelerator
from accel.errors import BackendError

pytestmark = pytest.mark.usefixtures("fresh_selection")


class Twin(CpuAccelerator):
    name = "twin"


class Faulty(CpuAccelerator):
    def __init__(self):
        raise OSError("libvendor.so: cannot open shared object file")


@pytest.fixture(autouse=True)
def plug_ins(monkeypatch):
    points = {"twin": f"{__name__}:Twin", "faulty": f"{__name__}:Faulty", "cpu": f"{__name__}:Faulty"}
    monkeypatch.setattr(selection, "_plug_ins", lambda: points)


@pytest.mark.parametrize(
    ("argument", "ours", "deepspeeds", "name", "reason"),
    [
        ("twin", "cpu", "cpu", "twin", "asked for by name"),
        (None, " Twin ", "cpu", "twin", "set by ACCEL_BACKEND"),
        (None, "", "TWIN", "twin", "set by DS_ACCELERATOR"),
        ("auto", "cpu", "twin", "cpu", "set by ACCEL_BACKEND"),
    ],
)
def test_the_argument_then_our_variable_then_deepspeeds(
    monkeypatch, argument, ours, deepspeeds, name, reason
):
    monkeypatch.setenv("ACCEL_BACKEND", ours)
    monkeypatch.setenv("DS_ACCELERATOR", deepspeeds)
    hw, why = selection.select(argument)
    assert (hw.name, why) == (name, reason)
    assert hw is accel.get_accelerator(name)


def test_probing_says_what_it_passed_over_and_never_picks_a_simulator_or_plug_in(monkeypatch):
    monkeypatch.setitem(selection._failures, "cuda", "no NVIDIA GPU found")
    hw, why = selection.select()
    assert (hw.name, why) == ("cpu", "npu: torch_npu is not installed; cuda: no NVIDIA GPU found")


def test_the_npu_is_preferred_to_a_gpu(monkeypatch):
    del selection._failures["npu"]
    monkeypatch.setitem(selection._BUILT_IN, "npu", f"{__name__}:Twin")
    monkeypatch.setitem(selection._BUILT_IN, "cuda", "accel.backends.cpu:CpuAccelerator")
    assert accel.get_accelerator().name == "twin"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cdua", "Unknown backend 'cdua' .set by ACCEL_BACKEND.. Did you mean 'cuda'"),
        ("faulty", "cannot be used: OSError: libvendor.so"),
        ("npu", "cannot be used: torch_npu is not installed"),
    ],
)
def test_a_backend_that_was_asked_for_and_is_missing_is_an_error(monkeypatch, name, message):
    monkeypatch.setenv("ACCEL_BACKEND", name)
    with pytest.raises(BackendError, match=message):
        accel.get_accelerator()


def test_a_plug_in_cannot_take_a_built_in_name():
    assert type(accel.get_accelerator("cpu")) is CpuAccelerator
    assert selection.backend_names().count("cpu") == 1


def test_probing_a_plug_in_does_not_give_it_the_hosts_tensors():
    host = torch.device("cpu")
    accel.get_accelerator("cpu")
    assert selection.why_unavailable("twin") is None
    assert accelerator_for(host).name == accelerator_for(torch.device("meta")).name == "cpu"
    accel.get_accelerator("twin")
    assert accelerator_for(host).name == "twin"


def test_importing_accel_and_its_plug_in_loads_no_torch_or_vendor():
    script = (
        "import sys, accel, accel.testing.plugin, accel.backends.apex as apex; apex.probe();"
        "print(sorted({'torch', 'torch_npu', 'apex', 'deepspeed', 'numpy', 'mpi4py'} & set(sys.modules)))"
    )
    root = accel.__path__[0] + "/.."
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
