"""Imports point down the layers, and a vendor's library is used only in its adapter."""

import ast
import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# From the bottom up. A package may import its own layer and those below.
LAYERS = (
    ("errors", "host_copies", "masks", "printing", "processes", "textfiles", "torch_internals"),
    ("backends", "simulators"),
    ("plan",),
    ("optim", "precision", "ops"),
    ("checkpoint", "data"),
    ("parallel",),
    ("fusion",),
    ("engines",),
    ("models", "rehearsal"),
    ("launchers", "testing", "__init__", "__main__"),
)
HEIGHT = {package: height for height, packages in enumerate(LAYERS) for package in packages}
# What `accel.<name>` stands for, where it is not a package.
EXPORTED_FROM = {
    "AccelError": "errors",
    "Accelerator": "backends",
    "Capabilities": "backends",
    "Engine": "engines",
    "Mask": "masks",
    "ModelSpec": "parallel",
    "NoSuchHardware": "backends",
    "__file__": "errors",
    "__version__": "errors",
    "get_accelerator": "backends",
    "load": "engines",
    "prepare": "engines",
    "print_rank_0": "backends",
    "redirect_cuda": "backends",
    "save": "engines",
    "see_memory_usage": "backends",
}

NPU = ("accel/backends/npu*", "accel/simulators/npu/*")
# The simulated NPU names CUDA in order to refuse it.
CUDA = (
    "accel/backends/cuda.py",
    "accel/backends/redirect/*",
    "accel/simulators/cuda/*",
    "accel/simulators/npu/*",
)
ADAPTERS = {
    "torch.cuda": CUDA,
    "torch.backends.cuda": CUDA,
    "torch.backends.cudnn": CUDA,
    "torch.npu": NPU,
    "torch_npu": NPU,
    "apex": ("accel/backends/apex.py",),
    "liger_kernel": ("accel/backends/liger.py",),
    "amp_C": ("accel/backends/apex.py",),
    "deepspeed": ("accel/backends/deepspeed.py", "accel/engines/deepspeed/*"),
}
# ZeRO 3's hooks must not run twice, and the redirection of CUDA stands in for torch's DataParallel.
MAY_REPLACE_FORWARD = ("accel/engines/deepspeed/*", "accel/backends/redirect/training.py")
# These stand in for parts of torch, watch it, or call a vendor's kernel through it.
MAY_REACH_INTO_TORCH = tuple(
    f"accel/{place}*" for place in ("torch_internals", "simulators", "rehearsal", "backends", "testing")
)
DEVICE_METHODS = {"cuda": CUDA, "is_cuda": CUDA, "npu": NPU, "is_npu": NPU}
DEVICE_NAMES = {"cuda", "npu", "sim-cuda", "sim-npu", "nccl", "hccl"}


def names_used(tree, path):
    """Each dotted name that the code imports or reaches through an import, with its line."""
    package = path.split("/")[:-1]
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                bound[alias.asname or top] = alias.name if alias.asname else top
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else []
            for alias in node.names:
                name = ".".join(filter(None, [*parents, node.module, alias.name]))
                bound[alias.asname or alias.name] = name
                yield node.lineno, name
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            first = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(first, ast.Constant):
                yield node.lineno, first.value.rstrip(".")
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in bound:
                yield node.lineno, f"{bound[first]}.{rest}"


def violations(path, source):
    """`path` is the file's place in the installed package."""
    tree, own = ast.parse(source), path.split("/")[1].removesuffix(".py")
    found = set()

    def outside(adapters):
        return not any(fnmatch(path, pattern) for pattern in adapters)

    for line, name in names_used(tree, path):
        parts = name.split(".")
        for vendor, adapters in ADAPTERS.items():
            if f"{name}.".startswith(f"{vendor}.") and outside(adapters):
                found.add((line, f"{vendor} outside its adapter"))
        if parts[0] == "accel" and parts[1:] and HEIGHT[EXPORTED_FROM.get(parts[1], parts[1])] > HEIGHT[own]:
            found.add((line, f"{own} imports {parts[1]}, which is above it"))
        if parts[0] in ("models", "launchers"):
            found.add((line, f"{parts[0]} installs as accel.{parts[0]}"))
        if re.match(r"torch\b.*\._(?!_|foreach)", name) and outside(MAY_REACH_INTO_TORCH):
            found.add((line, f"{name} is private; go through torch_internals"))
        if parts[0] == "torch" and own == "plan":
            found.add((line, "the planner imports torch"))
        if name.startswith("torch.distributed") and own == "models":
            found.add((line, "a model knows of ranks"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and outside(DEVICE_METHODS.get(node.attr, ("*",))):
            found.add((node.lineno, f".{node.attr} outside its adapter"))
        if replaces_forward(node) and outside(MAY_REPLACE_FORWARD):
            found.add((node.lineno, "forward is replaced; use wrap_call"))
        if own not in ("backends", "simulators") and isinstance(node, (ast.Compare, ast.Call)):
            given = (
                [node.left, *node.comparators] if isinstance(node, ast.Compare) else device_arguments(node)
            )
            for value in (part for argument in given for part in getattr(argument, "elts", [argument])):
                if isinstance(value, ast.Constant) and str(value.value).partition(":")[0] in DEVICE_NAMES:
                    found.add((node.lineno, f"{value.value!r} is hard-coded; ask a capability"))
    return [f"{path}:{line}: {what}" for line, what in sorted(found)]


def replaces_forward(node):
    if isinstance(node, ast.Call):
        sets = ast.unparse(node.func).endswith(("setattr", "patches.replace"))
        return sets and any(ast.unparse(argument) == "'forward'" for argument in node.args)
    target = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
    return target.endswith((".forward", ")['forward']", "__dict__['forward']"))


def device_arguments(call):
    takes_device = ast.unparse(call.func).endswith((".to", ".device", "autocast", "init_process_group"))
    return [
        *(call.args if takes_device else ()),
        *(word.value for word in call.keywords if word.arg == "device"),
    ]


def test_the_source_keeps_its_layers_and_adapters():
    sources = {
        f"accel/{file.relative_to(ROOT).as_posix().removeprefix('accel/')}": file.read_text("utf-8")
        for folder in ("accel", "models", "launchers")
        for file in (ROOT / folder).rglob("*.py")
    }
    assert {path.split("/")[1].removesuffix(".py") for path in sources} == set(HEIGHT)
    assert [found for path, source in sources.items() for found in violations(path, source)] == []


@pytest.mark.parametrize(
    ("path", "source", "message"),
    [
        ("engines/ddp.py", "import torch\ntorch.cuda.synchronize()", "torch.cuda outside"),
        ("engines/ddp.py", "import torch as t\nt.npu.synchronize()", "torch.npu outside"),
        ("engines/ddp.py", "from torch import cuda", "torch.cuda outside"),
        ("optim/adam.py", "def f():\n    from apex.optimizers import FusedAdam", "apex outside"),
        ("backends/cuda.py", "import torch_npu", "torch_npu outside"),
        ("launchers/cli.py", "importlib.import_module('deepspeed')", "deepspeed outside"),
        ("models/gpt2.py", "x.cuda()", ".cuda outside"),
        ("models/gpt2.py", "x.to('cuda:0')", "hard-coded"),
        ("models/gpt2.py", "zeros(1, device='npu')", "hard-coded"),
        ("engines/ddp.py", "if hw.name in ('npu', 'sim-npu'): pass", "hard-coded"),
        ("backends/base.py", "def f():\n    from accel.plan.settings import Settings", "above it"),
        ("engines/ddp.py", "from accel import models", "above it"),
        ("engines/ddp.py", "from ..launchers import cli", "above it"),
        ("engines/ddp.py", "import_module(f'accel.models.{name}')", "above it"),
        ("ops/layers.py", "import accel\naccel.prepare(model)", "above it"),
        ("textfiles.py", "from accel.backends import ranks", "above it"),
        ("launchers/cli.py", "from models import gpt2", "installs as accel.models"),
        ("parallel/tiles.py", "layer.forward = tiled", "forward is replaced"),
        ("parallel/tiles.py", "vars(layer)['forward'] = tiled", "forward is replaced"),
        ("fusion/head.py", "setattr(layer, 'forward', tiled)", "forward is replaced"),
        ("parallel/shard.py", "from torch.utils._pytree import tree_map", "is private"),
        ("plan/memory.py", "import torch", "planner imports torch"),
        ("models/gpt2.py", "import torch.distributed as dist", "knows of ranks"),
    ],
)
def test_a_planted_violation_is_caught(path, source, message):
    assert message in "\n".join(violations(f"accel/{path}", source))
