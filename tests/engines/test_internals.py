"""What depends on torch's release. The engines' other tests hold every release to the same curves."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import accel
from accel.errors import ModelError
from accel.parallel import torch_internals, world


@pytest.mark.parametrize(("early_stop", "calls"), [(True, 1), (False, 2)])
def test_a_recomputation_can_be_made_to_run_to_its_end(early_stop, calls):
    ends = []

    def block(x):
        y = x.sin()
        ends.append(y.detach())
        return y + 1

    x = torch.ones(2, requires_grad=True)
    torch_internals.checkpoint(block, x, use_reentrant=False, early_stop=early_stop).sum().backward()
    assert len(ends) == calls and torch.equal(x.grad, x.detach().cos())


def test_on_torch_2_7_fsdp_refuses_several_dtypes_by_name(monkeypatch):
    monkeypatch.setattr(torch_internals, "_RELEASE", (2, 7))
    world.join(accel.get_accelerator("cpu"), even_alone=True)
    model = nn.Sequential(nn.Linear(2, 2).bfloat16().requires_grad_(False), nn.Linear(2, 2))
    with pytest.raises(ModelError, match=r"torch.bfloat16, torch.float32\) needs torch 2.8 .* --engine ddp"):
        torch_internals.fully_shard(model, init_device_mesh("cpu", (1,)))
