"""The rules of every simulator."""

import gc

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import accel
import accel.ops
from accel.errors import BackendError
from accel.simulators.profiles import device_count, parse_size
from accel.simulators.rules import RuleError
from accel.testing import run_ranks

MISTAKES = [
    ("host-tensor", lambda x: x + torch.ones(2)),
    ("host-tensor", lambda x: torch.cat([torch.ones(2), x])),
    ("host-tensor", lambda x: torch.stack([x.sum(), torch.ones(())])),
    ("host-tensor", lambda x: torch.zeros(()).add_(x.sum())),
    ("host-tensor", lambda x: torch.ones(2)[x.long()]),
    ("host-tensor", lambda x: x.index_put_((x.long(),), torch.ones(2))),
    ("host-tensor", lambda x: torch.embedding(x[None], torch.tensor([0]))),
    ("host-tensor", lambda x: x.gather(0, torch.tensor([0]))),
    ("host-tensor", lambda x: torch._foreach_add_([x], [torch.ones(2)])),
    ("host-generator", lambda x: x.normal_(generator=torch.Generator())),
    ("numpy", lambda x: x.numpy()),
    ("numpy", lambda x: numpy.asarray(x)),
    ("out-of-memory", lambda x: x.new_ones(10**6, 1) + x.new_ones(10**6)),
    ("not-simulated", lambda x: x.to_sparse()),
]


@pytest.mark.parametrize(("rule", "mistake"), MISTAKES, ids=[rule for rule, _ in MISTAKES])
def test_a_mistake_names_its_rule_and_line(hw, rule, mistake):
    with pytest.raises(RuleError, match=f"{hw.name} rule '{rule}'") as failure:
        mistake(torch.ones(2, device=hw.device))
    assert f"at {__file__}:{mistake.__code__.co_firstlineno}: " in str(failure.value)


def test_a_mistake_inside_a_library_names_both_lines(hw):
    x = torch.ones(2, device=hw.device)
    with pytest.raises(RuleError, match=r"at .*test_rules.py:\d+: accel.ops.swiglu.*\n  in .*accel/"):
        accel.ops.swiglu(x, torch.ones(2))


def test_the_users_own_errors_stay_as_they_are(hw):
    x = torch.ones(2, 3, device=hw.device)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as failure:
        x @ x
    assert not isinstance(failure.value, RuleError)


def test_a_full_card_refuses_and_recovers(hw):
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError) as failure:
        torch.zeros(hw.total_memory() + 1, dtype=torch.uint8, device=hw.device)
    assert hw.is_out_of_memory(failure.value)
    assert torch.ones(3, device=hw.device).sum().item() == 3


def use_the_next_ranks_device():
    hw, rank = accel.get_accelerator(), dist.get_rank()
    assert hw.device_count() == torch.accelerator.device_count() == 3
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(hw.device_name(rank)), device_ids=[rank])
    model(torch.ones(1, 2)).sum().backward()
    with pytest.raises(RuleError, match="'other-device'"):
        torch.ones(1).to(hw.device_name(1 + rank % 2))
    return model.module.bias.grad.tolist()


def test_each_local_rank_has_a_device_and_may_use_no_other(hw):
    assert run_ranks(use_the_next_ranks_device, 3, backend=hw.name) == [pytest.approx([1, 1])] * 3


@pytest.mark.parametrize(("text", "size"), [("4096", 4096), ("1.5GB", 1.5e9), ("32 GiB", 2**35), ("8m", 8e6)])
def test_sizes(text, size):
    assert parse_size(text) == size


@settings(derandomize=True, deadline=None)
@given(st.text() | st.from_regex(r"-?\d*\.?\d* ?[kmgx]?i?b?", fullmatch=True))
def test_any_text_is_a_positive_size_or_refused(text):
    try:
        assert 1 <= parse_size(text) < 2**63
    except BackendError as error:
        assert "ACCEL_SIM_MEMORY" in str(error)


@pytest.mark.parametrize("count", ["0", "17", "two", "-1"])
def test_a_bad_number_of_devices_is_refused(monkeypatch, count):
    monkeypatch.setenv("ACCEL_SIM_DEVICES", count)
    with pytest.raises(BackendError, match="ACCEL_SIM_DEVICES"):
        device_count()


def test_a_write_that_overlaps_its_source_is_refused_as_on_the_host(hw):
    x = torch.arange(6.0, device=hw.device)
    for mistake in (lambda: x[1:].copy_(x[:-1]), lambda: x[1:].add_(x[:-1])):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            mistake()


def test_one_mistake_with_a_host_tensor_does_not_condemn_the_next_use(hw):
    x = torch.arange(3.0, device=hw.device)
    with pytest.raises(IndexError):
        x[torch.ones(5, dtype=torch.bool)]
    assert x[torch.tensor([2, 1])].tolist() == [2, 1]
