import io
import os
import re
import runpy
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, zeros
from torch.cuda import synchronize
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accel
from accel.errors import BackendError

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.cuda.amp.*deprecated")

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples/cuda_script.py"


@pytest.fixture
def redirection(accelerator):
    if accelerator.device_type == "cuda":
        pytest.skip("on a GPU there is nothing to redirect")
    with accel.redirect_cuda() as active:
        yield active


PLACEMENTS = {
    ".cuda()": lambda: torch.ones(2).cuda(),
    ".cuda(0)": lambda: torch.ones(2).cuda(0, non_blocking=True),
    "to a name": lambda: torch.ones(2).to("cuda:0", torch.float16),
    "to a number": lambda: torch.ones(2).to(0),
    "to a keyword": lambda: torch.ones(2).to(device=torch.device("cuda", 0)),
    "a factory": lambda: torch.arange(3, device="cuda"),
    "a factory imported earlier": lambda: zeros(3, device=0),
    "a tensor from a list": lambda: torch.tensor([1.0], device=torch.device(type="cuda")),
    "a method": lambda: torch.ones(2).new_zeros(3, device="cuda"),
    "a module's cuda": lambda: nn.Linear(2, 2).cuda().weight,
    "a module's to": lambda: nn.Linear(2, 2).to("cuda").weight,
    "a module's to a number": lambda: nn.Linear(2, 2).to(0).weight,
    "a module's keyword": lambda: nn.Linear(2, 2, device="cuda:0").weight,
    "a tensor type": lambda: torch.cuda.FloatTensor([1, 2]),
    "a type": lambda: torch.ones(2).type(torch.cuda.LongTensor),
    "a type's name": lambda: torch.ones(2).type("torch.cuda.HalfTensor"),
    "pinned": lambda: torch.ones(2, pin_memory=True).pin_memory().cuda(),
    "a loader": lambda: next(iter(DataLoader(torch.ones(4), 2, pin_memory=True))).cuda(),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(2, 2), device_ids=[0, 1])(input=torch.ones(3, 2)),
    "a generator": lambda: torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", PLACEMENTS)
def test_each_way_to_a_gpu_leads_to_the_accelerator(accelerator, redirection, way):
    tensor = PLACEMENTS[way]()
    assert tensor.device == accelerator.device
    assert tensor.is_cuda


def test_other_arguments_keep_their_meaning(accelerator, redirection):
    assert torch.ones(2, device="cuda").to("cpu").device == torch.device("cpu")
    assert (
        torch.ones(2).to(torch.int32).dtype == torch.ones(2).type(torch.cuda.IntTensor).dtype == torch.int32
    )
    assert torch.device("meta", 1) == torch.device("meta:1")
    assert isinstance(torch.device("cuda"), torch.device)
    assert isinstance(torch.default_generator, torch.Generator)
    assert isinstance(torch.ones(2).cuda(), torch.cuda.FloatTensor)
    assert not isinstance(torch.ones(2).cuda(), torch.cuda.LongTensor)
    with torch.device("cuda"):
        assert torch.ones(2).device == accelerator.device


def test_threads_and_backward_passes_are_redirected_too(accelerator, redirection):
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda")))
    thread.start()
    thread.join()
    assert made[0].device == accelerator.device
    x = torch.ones(2, device="cuda", requires_grad=True)
    checkpoint(lambda x: x * torch.full((2,), 3.0, device="cuda"), x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("context", "dtype"),
    [
        (lambda: torch.cuda.amp.autocast(), torch.float16),
        (lambda: torch.autocast("cuda"), torch.float16),
        (lambda: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.autocast("cuda", enabled=False), torch.float32),
    ],
)
def test_autocast_really_casts_and_keeps_cudas_default(redirection, context, dtype):
    with context():
        assert nn.Linear(2, 2).cuda()(torch.ones(1, 2).cuda()).dtype == dtype
        assert torch.is_autocast_enabled() == (dtype != torch.float32)


def test_a_custom_function_can_opt_out_of_autocast(redirection):
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("cuda"):
        assert Square.apply(torch.ones(2, 2).cuda().half()).dtype == torch.float32


@pytest.mark.parametrize(
    "build", [lambda: torch.cuda.amp.GradScaler(8.0), lambda: torch.GradScaler("cuda", 8.0)]
)
def test_the_scaler_is_the_backends_own_and_skips_an_overflow(accelerator, redirection, build):
    scaler, weight = build(), torch.ones(1, device="cuda", requires_grad=True)
    assert type(scaler) is type(accelerator.grad_scaler())
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.item(), scaler.get_scale()) == (1, 4)


def saved_on(location):
    """A file as torch writes it from that device."""
    plain, moved = io.BytesIO(), io.BytesIO()
    torch.save({"w": torch.arange(3.0)}, plain)
    tag = b"X" + len(location).to_bytes(4, "little") + location.encode()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(moved, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"X\3\0\0\0cpu", tag))
    return io.BytesIO(moved.getvalue())


@pytest.mark.parametrize(
    ("location", "map_location"),
    [
        ("cpu", "cuda"),
        ("cpu", torch.device("cuda:0")),
        ("cpu", lambda storage, location: storage.cuda(0)),
        ("cuda:0", None),
        ("cuda:3", {"cuda:3": "cuda:0"}),
    ],
)
def test_files_load_onto_the_accelerator(accelerator, redirection, location, map_location):
    loaded = torch.load(saved_on(location), map_location=map_location)["w"]
    assert (loaded.device, loaded.tolist()) == (accelerator.device, [0, 1, 2])
    assert redirection.redirected["torch.load"] == 1


def test_torch_cuda_answers_for_the_accelerator(accelerator, redirection):
    cuda = torch.cuda
    assert cuda.is_available() and cuda.device_count() == accelerator.device_count()
    assert (
        cuda.get_device_name(0)
        == cuda.get_device_properties("cuda:0").name
        == accelerator.capabilities.hardware
    )
    held = torch.ones(1000).cuda()
    assert held.nbytes <= cuda.memory_allocated() <= cuda.max_memory_allocated() < cuda.mem_get_info()[1]
    cuda.manual_seed_all(3)
    state, first = cuda.get_rng_state_all(), torch.rand(4, device="cuda").tolist()
    cuda.set_rng_state_all(state)
    assert torch.rand(4, device="cuda").tolist() == first
    cuda.manual_seed(3)
    with torch.random.fork_rng(devices=[0]):
        torch.rand(4, device="cuda")
    assert torch.rand(4, device="cuda").tolist() == first

    start, side = cuda.Event(enable_timing=True), cuda.Stream()
    start.record()
    with cuda.device(0), cuda.stream(side), cuda.nvtx.range("work"):
        held.mul_(2).record_stream(side)
    cuda.current_stream().wait_stream(side)
    assert start.elapsed_time(side.record_event(cuda.Event(enable_timing=True))) > 0
    with pytest.raises(BackendError, match="CUDA graphs cannot be redirected"):
        cuda.CUDAGraph()


def test_it_lists_what_it_redirected(accelerator, redirection):
    assert str(redirection).startswith(f"No CUDA call needed redirecting to {accelerator.name}")
    torch.ones(2).cuda().cuda().cpu().to("cpu")
    synchronize()
    assert redirection.redirected == {".cuda()": 2, "torch.cuda.synchronize": 1}
    assert re.search(r"\n +2  \.cuda\(\)\n +1  torch.cuda.synchronize$", str(redirection))


def test_classes_stay_classes_for_libraries_that_annotate_with_them(redirection):
    for name in ("CUDAGraph", "Event", "Stream", "device", "graph"):
        assert isinstance(None, getattr(torch.cuda, name) | None)


def test_a_script_can_still_patch_torch_cuda(redirection):
    with mock.patch("torch.cuda.device_count", return_value=99):
        assert torch.cuda.device_count() == 99
    assert 1 <= torch.cuda.device_count() < 99


def torch_as_it_is():
    owners = (torch.Tensor, torch.autocast, torch.GradScaler, DataLoader, threading.Thread, torch.amp)
    return (
        [dict(vars(owner)) for owner in owners],
        [type(module) for module in (torch, torch.cuda, dist)],
        (synchronize, torch.cuda.is_available(), torch.device("cuda").type),
        torch.overrides._get_current_function_mode_stack(),
    )


def test_undo_puts_everything_back_when_the_last_use_ends(accelerator):
    if accelerator.device_type == "cuda":
        pytest.skip("on a GPU there is nothing to redirect")
    before = torch_as_it_is()
    outer = accel.redirect_cuda()
    try:
        with accel.redirect_cuda():
            assert torch_as_it_is() != before
        assert torch.device("cuda").type == accelerator.device_type
        if accelerator.name != "cpu":
            with pytest.raises(BackendError, match=f"already redirected to {accelerator.name}"):
                accel.redirect_cuda("cpu")
    finally:
        outer.undo()
    outer.undo()
    assert torch_as_it_is() == before


def run_script(checkpoint_path):
    sys.argv = [str(SCRIPT), str(checkpoint_path)]
    with accel.redirect_cuda() as redirection:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return set(redirection.redirected)


def fp32_losses_without_cuda():
    torch.manual_seed(0)
    points = torch.randn(256, 8)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-2), []
    for x in points.split(64) * 8:
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(x), (x[:, 0] * x[:, 1] > 0).long()))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).view(8, 4).mean(1).tolist()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_usual_cuda_script_runs_unchanged(accelerator, on_ranks, world_size, tmp_path, capsys):
    redirected = on_ranks(run_script, world_size, tmp_path / "checkpoint.pt", join=False)[0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses == pytest.approx(fp32_losses_without_cuda(), abs=5e-3)
    if accelerator.device_type != "cuda":
        assert {".cuda()", "autocast", "GradScaler", "torch.load", "torch.cuda.synchronize"} <= redirected
        assert ("nccl" in redirected) == (world_size == 2)


SPAWNING = """
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "nowhere"

def work(index):
    print("child on", torch.ones(1, device=DEVICE).device)

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=1)
"""


@pytest.mark.usefixtures("needs_sim_npu")
def test_the_launcher_redirects_a_script_and_the_processes_that_it_spawns(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING)
    done = subprocess.run(
        [sys.executable, "-m", "accel", "launch", "--nproc", "1", "--redirect-cuda", tmp_path / "script.py"],
        env={**os.environ, "ACCEL_BACKEND": "sim-npu", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "child on npu:0" in done.stdout
    assert "torch.cuda.is_available" in done.stderr
