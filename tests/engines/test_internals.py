"""What depends on a library's release. The engines' other tests hold every release to the same curves."""

import ast
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import accel
from accel import torch_internals
from accel.errors import ModelError
from accel.parallel import world
from accel.testing import run_ranks

ROOT = Path(__file__).parents[2]
# For each library, the one module that reaches into it, and the files in which it defines those names.
INTERNALS = {
    "torch": (
        "accel/torch_internals.py",
        "_C/*.pyi _tensor.py autograd/*.py nn/modules/*.py utils/*.py distributed/*.py "
        "distributed/fsdp/**/*.py distributed/pipelining/*.py _functorch/_aot_autograd/*.py",
    ),
    "deepspeed": ("accel/engines/deepspeed/internals.py", "runtime/*.py runtime/zero/*.py utils/*.py"),
}


def missing_names(source, library):
    """The attributes that `source` uses and the library's source never names."""
    folder, patterns = Path(find_spec(library).origin).parent, INTERNALS[library][1].split()
    text = " ".join(file.read_text("utf-8") for pattern in patterns for file in folder.glob(pattern))
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
    # Some of torch's public methods are there only for the releases that have them.
    wanted = {name for name in used if library != "torch" or name.startswith("_")}
    return wanted - set(re.findall(r"\w+", text))


@pytest.mark.parametrize("library", INTERNALS)
def test_the_library_has_every_private_name_that_accel_uses(library):
    pytest.importorskip(library)
    source = (ROOT / INTERNALS[library][0]).read_text("utf-8")
    assert missing_names(f"{source}\nzero._was_renamed()", library) == {"_was_renamed"}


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


def leave_with_work_in_flight():
    # gloo's thread then gets the GIL only if leaving gives it up.
    sys.setswitchinterval(10)
    for _ in range(20):
        world.join(accel.get_accelerator("cpu"), even_alone=True)
        dist.all_reduce(torch.ones(1_000_000), async_op=True)
        world.leave()
    return dist.is_initialized()


def test_leaving_does_not_deadlock_with_gloos_threads():
    assert run_ranks(leave_with_work_in_flight, 1, backend="cpu", timeout=120) == [False]
