from dataclasses import replace

import pytest

from accel.backends.capabilities import Library
from accel.errors import SettingsError
from accel.plan.weakest import weakest
from tests.plan.facts import NO_DEEPSPEED, cards, cpu, plan


def test_equal_machines_stay_as_they_are():
    assert weakest([cards("8xA100")] * 8) == cards("8xA100")


@pytest.mark.parametrize("order", [1, -1])
def test_memory_and_formats_may_come_from_different_ranks(order):
    common = weakest([cards("2xA100-20GB"), cards("2xV100-32GB")][::order])
    assert common.memory_per_rank == 20 * 2**30 and not common.capabilities.tf32
    choices = plan(common).choices
    assert choices["precision"].value == "fp16" and "V100" in choices["precision"].reason
    assert "weakest" in choices["backend"].reason


def test_a_kernel_or_library_that_one_rank_lacks_is_not_used():
    assert plan(weakest([cards("2x910B"), cards("2x910A")])).optimizer_kernel == "npu-fused"
    with_apex = cards("2xA100", apex=Library("25.05"))
    assert plan(with_apex).optimizer_kernel == "apex-fused"
    common = weakest([with_apex, cards("2xA100", deepspeed=NO_DEEPSPEED)])
    assert plan(common).optimizer_kernel == "torch-fused"
    with pytest.raises(SettingsError, match="DeepSpeed is not installed"):
        plan(common, engine="deepspeed")


def test_nodes_of_different_sizes_share_a_divisor_and_the_least_memory_per_rank():
    nodes = [replace(cpu(ranks, memory=24 * 10**9), world_size=10) for ranks in (4, 6)]
    common = weakest(nodes)
    assert (common.local_size, common.memory_per_rank, common.host_memory) == (2, 4 * 10**9, 8 * 10**9)


def test_one_node_with_too_few_devices_is_refused_on_all():
    with pytest.raises(SettingsError, match="this machine shows 7"):
        plan(weakest([cards("16xA100"), cards("16xA100", device_count=7)]))
