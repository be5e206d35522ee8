"""Each update rule against published figures and an independent implementation."""

import copy

import pytest
import torch
from torch import nn

import accel
from accel.backends.deepspeed import load
from accel.optim import BertAdam, Lamb
from accel.optim.adam import Adam


def steps(make, start, grad, count, device):
    weight = nn.Parameter(torch.tensor(start).to(device))
    weight.grad = torch.tensor(grad).to(device)
    optimizer, seen = make([weight]), []
    for _ in range(count):
        optimizer.step()
        seen.append(weight.detach().cpu().tolist())
    return seen


def test_lamb_gives_deepspeeds_figures(accelerator):
    seen = steps(
        lambda p: Lamb(p, lr=0.1, weight_decay=0.01), [1.0, 2, 3], [0.1, -0.2, 0.3], 2, accelerator.device
    )
    assert seen[0] == pytest.approx([0.931617, 2.067737, 2.931185], abs=2e-6)
    assert seen[1] == pytest.approx([0.881227, 2.117772, 2.880559], abs=2e-6)


def test_lamb_without_bias_correction_or_decay(accelerator):
    (seen,) = steps(
        lambda p: Lamb(p, lr=0.1, bias_correction=False), [3.0, 4], [1.0, 1], 1, accelerator.device
    )
    assert seen == pytest.approx([2.646, 3.646], abs=1e-3)


@pytest.mark.parametrize(("start", "coefficient"), [([0.0, 0.0], 1), ([1e-6, 0.0], 0.2), ([900.0, 0.0], 0.3)])
def test_lamb_clamps_the_trust_ratio(accelerator, start, coefficient):
    options = {"lr": 1, "min_coeff": 0.2, "max_coeff": 0.3, "bias_correction": False}
    (seen,) = steps(lambda p: Lamb(p, **options), start, [1.0, 1], 1, accelerator.device)
    assert seen[1] == pytest.approx(-coefficient * 0.1 / 0.001**0.5, rel=1e-4)


def test_bert_adam_gives_the_originals_figures(accelerator):
    seen = steps(lambda p: BertAdam(p, lr=0.1), [1.0, 1], [1.0, 1], 3, accelerator.device)
    assert [step[0] for step in seen] == pytest.approx([0.6828, 0.2572, -0.2381], abs=1e-4)


def test_bert_adam_warms_up_and_stops_at_zero():
    seen = [
        step[0] for step in steps(lambda p: BertAdam(p, 0.1, warmup=0.5, t_total=4), [1.0], [1.0], 7, "cpu")
    ]
    assert 1 == seen[0] > seen[1] > seen[2] > seen[3] == seen[4] == seen[6]


def run(optimizer_of, count=5):
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(33, 7), (5,), ()]]
    optimizer = optimizer_of(weights)
    for step in range(count):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        # The last parameter sits a step out, so its bias correction differs.
        weights[-1].grad = None if step == 1 else weights[-1].grad
        optimizer.step()
    return weights, optimizer


@pytest.mark.parametrize("reference", [torch.optim.Adam, torch.optim.AdamW])
def test_multi_tensor_adam_is_torchs(reference):
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    ours, _ = run(lambda p: Adam(p, reference is torch.optim.AdamW, bias_correction=True, **options))
    torch.testing.assert_close(ours, run(lambda p: reference(p, **options))[0])


def test_lamb_is_deepspeeds_plain_torch_lamb():
    load("cpu")
    from deepspeed.ops.op_builder.npu.fused_lamb import NPUFusedLamb

    class Oracle(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                state = self.state[p] or {"m": torch.zeros_like(p), "v": torch.zeros_like(p), "step": 0}
                self.state[p] = state = {**state, "step": state["step"] + 1}
                arguments = (0.1, 0.9, 0.999, 0.5, 0.01, 1e-8, 1.0, state["step"], 1, 1, 0.05)
                NPUFusedLamb.lamb(p.data, torch.tensor([]), state["m"], state["v"], p.grad, *arguments)

    ours, _ = run(lambda p: Lamb(p, lr=0.1, weight_decay=0.05, max_coeff=0.5))
    torch.testing.assert_close(ours, run(lambda p: Oracle(p, {}))[0])


@pytest.mark.parametrize("rule", [Lamb, BertAdam])
def test_state_dict_continues_a_run(rule):
    weights, optimizer = run(rule)
    copies = copy.deepcopy(weights)
    restored = rule(copies)
    restored.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for weight in [*weights, *copies]:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    restored.step()
    assert all(map(torch.equal, weights, copies))


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"min_coeff": 11}, {"eps": float("nan")}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(accel.AccelError, match=next(iter(options))):
        Lamb([nn.Parameter(torch.ones(1))], **options)
