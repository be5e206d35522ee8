"""Scripts written for other libraries train on the simulated device, unchanged, under `accel launch`."""

import json
import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

SCRIPTS = Path(__file__).with_name("scripts")


@cache
def expected_weight():
    shared = runpy.run_path(str(SCRIPTS / "shared.py"))
    model, (x, labels) = shared["model"](), shared["dataset"]().tensors
    optimizer = torch.optim.Adam(model.parameters(), shared["LR"])
    for _ in range(shared["STEPS"]):
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model[0].weight.detach()


def launch(hw, folder, ranks, *program, **variables):
    command = [sys.executable, "-m", "accel", "launch", "--backend", hw.name, "--nproc", str(ranks)]
    environment = {**os.environ, "SCRIPT_OUT": str(folder), "OMP_NUM_THREADS": "1", **variables}
    return subprocess.run(
        [*command, *map(str, program)],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )


def check(hw, folder, library, ranks):
    results = [json.loads((folder / f"with_{library}-{rank}.json").read_text()) for rank in range(ranks)]
    for rank, result in enumerate(results):
        index = 0 if "stand-in" in hw.capabilities.simulation else rank
        assert result["device"] == f"{hw.device_type}:{index}"
        torch.testing.assert_close(torch.tensor(result["weight"]), expected_weight(), atol=1e-4, rtol=0)


def train(hw, folder, library, ranks):
    if library == "transfer_to_npu" and hw.device_type != "npu":
        pytest.skip("needs sim-npu")
    flags = ["--redirect-cuda"] if (library, hw.device_type) == ("lightning", "npu") else []
    done = launch(hw, folder, ranks, *flags, SCRIPTS / f"with_{library}.py")
    assert done.returncode == 0 and "no operator ran" not in done.stderr, done.stderr
    check(hw, folder, library, ranks)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "library", ["trainer", "accelerate", "lightning", "deepspeed", "fsdp2", "transfer_to_npu"]
)
def test_a_script_gives_the_plain_loops_weights(real, tmp_path, library, ranks, pytestconfig):
    if ranks == 1 and library != "trainer" and not pytestconfig.getoption("all_sizes"):
        pytest.skip("on one rank only with --all-sizes")
    train(real, tmp_path, library, ranks)


@pytest.mark.parametrize("library", ["trainer", "fsdp2", "transfer_to_npu"])
def test_so_it_does_on_the_stand_in(stand_in, tmp_path, library):
    if library == "fsdp2" and (reason := stand_in.capabilities.unsupported_engines.get("fsdp")):
        pytest.skip(reason)
    train(stand_in, tmp_path, library, 2)


SPAWNS = """
import torch

def work(rank):
    device = torch.device(torch.accelerator.current_accelerator().type, rank)
    print((torch.ones(1, device=device) + rank).item(), flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=torch.accelerator.device_count())
"""


def test_a_script_may_start_ranks_of_its_own(real, tmp_path):
    (tmp_path / "spawns.py").write_text(SPAWNS)
    done = launch(real, tmp_path, 1, "spawns.py", ACCEL_SIM_DEVICES="2")
    assert sorted(done.stdout.split()) == ["1.0", "2.0"], done.stderr


def test_a_script_that_never_uses_the_device_is_told(hw, tmp_path):
    (tmp_path / "host.py").write_text("import torch\nprint(torch.ones(2).sum().item())")
    done = launch(hw, tmp_path, 1, "host.py")
    assert (done.returncode, done.stdout) == (0, "2.0\n")
    assert done.stderr.count(f"no operator ran on the device of {hw.name}") == 1
