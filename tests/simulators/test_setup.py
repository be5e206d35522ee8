"""`accel setup`, and what the simulators say where they are not set up."""

import json
import os
import subprocess
import sys

import pytest

from accel.errors import BackendError
from accel.simulators.packages import Package, torch_build


def accel(*words, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "ACCEL_SIM_STAND_IN"}
    command = [sys.executable, "-m", "accel", *words]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_what_is_set_up_needs_no_network(real):
    done = accel("setup", real.name, PIP_NO_INDEX="1")
    assert done.returncode == 0 and f"{real.name} is ready, under the real" in done.stdout, done.stderr


def test_the_plan_and_doctor_name_the_software_in_use(hw):
    from accel.launchers.cli import main
    from accel.plan.machine import describe
    from accel.plan.planner import make_plan
    from accel.plan.resolve import resolve

    assert main(["doctor", "--backend", hw.name]) == 0
    assert hw.capabilities.simulation in str(make_plan(resolve({}), describe(hw.name), None))


def test_without_the_real_torch_npu_the_stand_in_says_why(stand_in, tmp_path):
    facts = json.loads(accel("doctor", "--json", ACCEL_BACKEND="sim-npu", ACCEL_CACHE=str(tmp_path)).stdout)
    assert (
        facts["passed"] and "stand-in" in facts["simulation"] and "accel setup sim-npu" in facts["simulation"]
    )


@pytest.mark.parametrize("name", ["sim-cuda", "sim-npu"])
def test_a_missing_compiler_is_named(tmp_path, name):
    done = accel("setup", name, CXX="nonesuch", ACCEL_CACHE=str(tmp_path))
    assert done.returncode == 2 and "C++ compiler" in done.stderr and not list(tmp_path.iterdir())


def test_a_script_never_falls_back_to_the_host(tmp_path):
    if torch_build().has_cuda:
        pytest.skip("needs a CPU build of torch")
    (tmp_path / "script.py").write_text("print('trained')")
    done = accel(
        "launch",
        "--nproc",
        "1",
        str(tmp_path / "script.py"),
        ACCEL_BACKEND="sim-cuda",
        ACCEL_CACHE=str(tmp_path),
    )
    assert (done.returncode, done.stdout) == (2, "") and "accel setup sim-cuda" in done.stderr


def test_a_failed_fetch_names_the_cause_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    package = Package("torch-npu", "0.0.1", ("torch_npu",), "1 MB")
    with pytest.raises(
        BackendError, match=r"pip could not fetch torch-npu 0\.0\.1.*No matching distribution"
    ):
        package.fetch()
    assert not package.is_fetched() and not [
        path for path in package.folder.parent.iterdir() if path.is_dir()
    ]
