"""The apex adapter, and the real planner and engines through it, against a stand-in for apex."""

import dataclasses
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import accel
from accel.backends import apex, deepspeed
from accel.checkpoint import Checkpoint
from accel.errors import BackendError, SettingsError
from accel.testing import run_ranks

pytestmark = pytest.mark.usefixtures("forget_apex")

SETTINGS = {"backend": "cpu", "precision": "fp32", "lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path with a whole apex in it, on a backend that prefers apex's kernels as cuda does."""
    folder = tmp_path / "site"
    shutil.copytree(
        Path(__file__).with_name("stand_ins"), folder, ignore=shutil.ignore_patterns("__pycache__")
    )
    (folder / "apex-0.1.dist-info").mkdir()
    (folder / "apex-0.1.dist-info/METADATA").write_text("Name: apex\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(folder)
    hw = accel.get_accelerator("cpu")
    kernels = ("apex-fused", "torch-fused")
    monkeypatch.setattr(hw, "capabilities", dataclasses.replace(hw.capabilities, optimizer_kernels=kernels))
    return folder


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def rows(step):
    return 3 * torch.randn(7, 6, generator=torch.Generator().manual_seed(step))


def loss_of(model, x):
    return (model(x) - 4 * x[:, :1]).square().mean()


def train(engine, steps):
    return [float(engine.train_step(engine.shard(rows(step)), loss_of)) for step in steps]


def plain_losses(optimizer_class, steps):
    model = network()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.3), (1, 0.0))
    ]
    optimizer, losses = optimizer_class(groups, lr=0.05, betas=(0.8, 0.9), eps=1e-3), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model, rows(step)))
        losses[-1].backward()
        optimizer.step()
    return pytest.approx([loss.item() for loss in losses], rel=1e-5)


def test_a_whole_apex_is_found_without_importing_it(site):
    assert apex.probe() == accel.backends.capabilities.Library(version="0.1")
    assert "apex" not in sys.modules


def test_the_unrelated_package_is_named_and_never_imported(site):
    shutil.rmtree(site / "apex")
    (site / "apex").mkdir()
    (site / "apex/__init__.py").write_text("raise SystemExit('the web package was imported')")
    choice = accel.prepare(network(), **SETTINGS).plan.choices["optimizer_kernel"]
    assert choice.value == "torch-fused" and "is not NVIDIA's" in choice.reason
    with pytest.raises(BackendError, match="is not NVIDIA's"):
        apex.distributed_data_parallel(network(), False, 1)


def test_without_amp_c_the_plan_picks_another_kernel_and_says_why(site):
    (site / "amp_C.py").unlink()
    choice = accel.prepare(network(), **SETTINGS).plan.choices["optimizer_kernel"]
    assert choice.value == "torch-fused" and "no compiled amp_C" in choice.reason
    with pytest.raises(SettingsError, match="no compiled amp_C"):
        accel.prepare(network(), optimizer="apex-lamb", **SETTINGS)


def test_an_extension_built_for_another_torch_is_reported_with_its_cause(site):
    (site / "amp_C.py").write_text("raise ImportError('undefined symbol: _ZN3c104cuda')")
    with pytest.raises(BackendError, match=r'undefined symbol.*optimizer_kernel="torch-fused"'):
        accel.prepare(network(), **SETTINGS)


def test_a_recent_apex_has_no_data_parallel_wrapper(site):
    shutil.rmtree(site / "apex/parallel")
    found = apex.probe()
    assert "25.05" in found.why_not("apex-ddp") and found.why_not("apex-fused") is None


@pytest.mark.parametrize(("rule", "plain"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)])
def test_fused_adam_gives_torchs_curve(site, rule, plain):
    engine = accel.prepare(network(), optimizer=rule, weight_decay=0.3, micro_batch=3, **SETTINGS)
    assert train(engine, range(5)) == plain_losses(plain, 5)
    assert sys.modules["apex.optimizers"].FusedAdam.steps_taken == 5


def test_a_model_with_only_matrices_gives_apex_no_empty_group(site):
    engine = accel.prepare(nn.Linear(6, 1, bias=False), weight_decay=0.3, **SETTINGS)
    first, second = train(engine, [0, 0])
    assert second < first


@pytest.mark.parametrize("kernels", [("apex-fused", "torch-fused"), ("torch-fused", "apex-fused")])
def test_a_checkpoint_moves_between_apex_and_torch(site, tmp_path, kernels):
    first, second = (
        accel.prepare(network(), optimizer_kernel=kernel, weight_decay=0.3, **SETTINGS) for kernel in kernels
    )
    losses = train(first, range(3))
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert losses + train(second, range(3, 6)) == plain_losses(torch.optim.AdamW, 6)


@pytest.fixture
def deepspeeds_fused_adam(monkeypatch):
    """DeepSpeed's own optimizer class, with torch's arithmetic in place of its CUDA kernel."""

    def kernel(chunk, flag, tensors, lr, beta1, beta2, eps, step, mode, bias_correction, decay):
        for grad, weight, first, second in zip(*tensors, strict=True):
            first.lerp_(grad, 1 - beta1)
            second.lerp_(grad * grad, 1 - beta2)
            weight -= lr * (
                first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps) + decay * weight
            )

    builder = SimpleNamespace(load=lambda: SimpleNamespace(multi_tensor_adam=kernel))
    monkeypatch.setattr(deepspeed.load("cpu").ops.adam.fused_adam, "FusedAdamBuilder", lambda: builder)
    monkeypatch.setattr(deepspeed, "probe", lambda *args: accel.backends.capabilities.Library("0.20"))
    hw = accel.get_accelerator("cpu")
    kernels = (*hw.capabilities.optimizer_kernels, "deepspeed-fused")
    monkeypatch.setattr(hw, "capabilities", dataclasses.replace(hw.capabilities, optimizer_kernels=kernels))


def saved_steps(path):
    slots = Checkpoint(path).contents["optimizer"]["slots"]
    return [own["step"]["value"] for own in slots.values()]


@pytest.mark.parametrize("kernel", ["apex-fused", "deepspeed-fused"])
def test_every_tensor_keeps_its_step_count_through_two_resumes(site, deepspeeds_fused_adam, tmp_path, kernel):
    losses = []
    for start, own in ((0, kernel), (5, kernel), (10, "torch-fused")):
        engine = accel.prepare(network(), optimizer_kernel=own, weight_decay=0.3, **SETTINGS)
        if start:
            engine.load(tmp_path / str(start))
        losses += train(engine, range(start, start + 5))
        engine.save(tmp_path / str(start + 5))
        assert saved_steps(tmp_path / str(start + 5)) == [start + 5] * 4
    assert losses == plain_losses(torch.optim.AdamW, 15)


@pytest.mark.parametrize("kernel", ["apex-fused", "deepspeed-fused"])
def test_loading_an_earlier_checkpoint_takes_the_step_count_back(
    site, deepspeeds_fused_adam, tmp_path, kernel
):
    engine = accel.prepare(network(), optimizer_kernel=kernel, weight_decay=0.3, **SETTINGS)
    losses = train(engine, range(2))
    engine.save(tmp_path / "early")
    train(engine, range(2, 6))
    engine.load(tmp_path / "early")
    assert losses + train(engine, range(2, 5)) == plain_losses(torch.optim.AdamW, 5)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_the_plan_says_when_apex_lamb_is_adam(site, decay):
    notes = accel.prepare(network(), optimizer="apex-lamb", weight_decay=decay, **SETTINGS).plan.notes
    assert any("is Adam" in note and 'optimizer="lamb"' in note for note in notes) == (not decay)


def test_fused_lamb_neither_wipes_nor_clips_the_gradients(site):
    """On the first step the direction is g / (|g| + eps), and eps is as large as the gradient here."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    engine = accel.prepare(model, optimizer="apex-lamb", **{**SETTINGS, "lr": 0.1, "eps": 30.0})
    engine.train_step(torch.tensor([[30.0, 10.0]]), lambda model, x: model(x).sum())
    assert engine.state_dict()["weight"].flatten().tolist() == pytest.approx([0.95, 0.975])


def train_on_shards(kernels):
    hw = accel.get_accelerator()
    hw.capabilities = dataclasses.replace(hw.capabilities, optimizer_kernels=kernels)
    engines = [
        accel.prepare(network(), weight_decay=0.3, **sharding, **SETTINGS)
        for sharding in ({"engine": "fsdp"}, {"zero": 2})
    ]
    return [(engine.plan.optimizer_kernel, train(engine, range(4))) for engine in engines]


def test_fused_adam_updates_a_rank_whose_last_shard_is_empty(site):
    expected = ("apex-fused", plain_losses(torch.optim.AdamW, 4))
    assert run_ranks(train_on_shards, 2, ("apex-fused",))[0] == [expected, expected]


def train_under_apex_ddp():
    options = {"message_size": 1000, "delay_allreduce": True, "micro_batch": 2, "weight_decay": 0.3}
    losses = train(accel.prepare(network(), engine="apex-ddp", **options, **SETTINGS), range(4))
    wrapper = sys.modules["apex.parallel"].DistributedDataParallel
    return losses, wrapper.built, wrapper.reductions


def test_apex_ddp_gives_the_single_process_curve_with_one_reduction_a_step(site):
    expected = (plain_losses(torch.optim.AdamW, 4), ((1000, True),), 4)
    assert run_ranks(train_under_apex_ddp, 2) == [expected, expected]
