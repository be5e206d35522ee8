import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import accel
from accel.backends import npu, selection
from accel.backends.sim_npu import simulate
from accel.errors import BackendError

ROOT = Path(__file__).parents[2]


def python(code, *paths, **variables):
    unset = ("ACCEL_BACKEND", "DS_ACCELERATOR", "TORCH_DEVICE_BACKEND_AUTOLOAD")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment.update(variables, PYTHONPATH=os.pathsep.join(map(str, (*paths, ROOT))))
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


@pytest.fixture
def broken_plug_in(tmp_path):
    """torch_npu as it is without the CANN toolkit, with the entry point through which torch loads it."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    record = tmp_path / "torch_npu-2.13.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch_npu\nVersion: 2.13.0\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    return tmp_path


def test_a_broken_plug_in_takes_plain_torch_down(broken_plug_in):
    assert "Failed to load the backend extension" in python("import torch", broken_plug_in).stderr


SURVIVES = """
import os, accel
from accel.launchers.cli import main
assert accel.get_accelerator().name == "cpu"
assert main(["doctor", "--json"]) == 0
os.environ["ACCEL_BACKEND"] = "npu"
assert main(["plan"]) == 2
"""


def test_a_broken_plug_in_gives_cpu_with_the_cause(broken_plug_in):
    done = python(SURVIVES, broken_plug_in, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["backend"] == "cpu" and "libhccl.so" in done.stdout
    warning, _, refusal = done.stderr.partition("(set by ACCEL_BACKEND) cannot be used")
    assert "present but unusable" in warning and "libhccl.so" in warning and "libhccl.so" in refusal


WRITTEN_FOR_THE_CARD = """
import accel
import torch, torch_npu
from torch_npu.npu.amp import autocast
with autocast():
    x = torch.ones(2, 2).npu()
    print((x @ x).dtype, torch.npu.get_device_name(), torch.accelerator.current_accelerator())
"""


def test_a_script_for_the_card_gets_the_stand_in_even_beside_a_broken_plug_in(stand_in, broken_plug_in):
    done = python(WRITTEN_FOR_THE_CARD, broken_plug_in, ACCEL_BACKEND="sim-npu", ACCEL_SIM_PROFILE="910A")
    assert (done.stdout, done.stderr) == ("torch.float16 Ascend910A npu\n", "")


@pytest.mark.parametrize(("driver", "error"), [(False, selection.NoSuchHardware), (True, BackendError)])
def test_a_driver_without_a_usable_card_is_a_fault(monkeypatch, tmp_path, stand_in, vendor, driver, error):
    monkeypatch.setattr(npu, "_DRIVER", tmp_path if driver else tmp_path / "absent")
    monkeypatch.setattr(vendor.npu, "is_available", lambda: False)
    for library, cause in ((None, "torch_npu is not installed"), (vendor, "sees no device")):
        with pytest.raises(BackendError, match=cause) as failure:
            npu.NpuAccelerator(library)
        assert failure.type is error


def test_the_simulator_is_never_taken_for_a_card(stand_in, monkeypatch):
    monkeypatch.delenv("ACCEL_BACKEND")
    with simulate() as hw:
        import torch_npu

        assert torch_npu.npu is torch.npu
        assert hw.capabilities.simulated and "simulated" in repr(hw)
        with pytest.raises(BackendError, match="torch_npu is not installed"):
            npu.NpuAccelerator()
    assert accel.get_accelerator().device_type != "npu"
    assert torch.get_device_module() is not torch.npu
    with pytest.raises(ImportError):
        import torch_npu


def test_the_vendors_cuda_redirection_works_and_ends_with_the_simulation(stand_in, monkeypatch):
    monkeypatch.delenv("ACCEL_BACKEND")
    with simulate() as hw:
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        assert torch.ones(1).cuda().device == hw.device
    with pytest.raises(AssertionError, match="sim-npu rule 'cuda'"):
        torch.ones(1).cuda()


def test_beside_other_backends_libraries_do_not_find_the_stand_in(stand_in):
    transformers = pytest.importorskip("transformers")
    assert not transformers.utils.is_torch_npu_available.__wrapped__()


@pytest.mark.parametrize("first", ["deepspeed", "torch_npu"])
@pytest.mark.usefixtures("npu")
def test_deepspeed_finds_the_card_whatever_is_imported_first(first):
    code = f"import accel, {first}, deepspeed; print(deepspeed.get_accelerator().device_name())"
    done = python(code, ACCEL_BACKEND="sim-npu")
    assert done.stdout.split()[-1:] == ["npu"], done.stderr
