"""What is timed. Each function sets one contestant up, in its own process, and returns its step."""

import itertools
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import accel
from accel.models.builder import ModelBuilder
from accel.models.config import make_config
from accel.plan.resolve import resolve
from benchmarks.speed.plain import PlainLlama, PlainModel
from benchmarks.speed.workloads import CLIP, IGNORED, LR, Workload

Batch = dict[str, Tensor]
# Returns the loss, where there is one.
Step = Callable[[], Tensor | None]


@dataclass(frozen=True)
class Setup:
    workload: Workload
    precision: str
    # An empty folder of this process's own.
    folder: Path

    def builder(self) -> ModelBuilder:
        """The source of every contestant's first weights."""
        return ModelBuilder(make_config(self.workload.model, **self.workload.model_options()))

    def batches(self, adapt: Callable[[Batch], Batch] = dict) -> Iterator[Batch]:
        """On the host, as a loader would give them."""
        arrays = self.workload.batches()
        return itertools.cycle(
            [adapt({k: torch.from_numpy(v) for k, v in batch.items()}) for batch in arrays]
        )


def accel_train(setup: Setup) -> Step:
    """The calls that `accel train` makes, with its defaults."""
    from accel.engines.prepare import build_engine
    from accel.launchers.training.recipe import Recipe
    from accel.plan.machine import describe

    accel.get_accelerator().tune_process()
    recipe = Recipe(resolve(setup.workload.settings() | {"precision": setup.precision}))
    builder, batches = setup.builder(), setup.batches()
    engine = build_engine(builder, recipe.plan(builder, describe(None)))
    return lambda: engine.train_step(
        engine.shard(next(batches)),
        lambda model, batch: model(**batch),
        count=_labelled,
    )


def accel_fused(setup: Setup) -> Step:
    """Transformers' class under `accel.prepare(fuse=True)`."""
    model, batches = _transformers_model(setup), setup.batches(_for_transformers)
    engine = accel.prepare(model, lr=LR, clip=CLIP, precision=setup.precision, fuse=True)
    return lambda: engine.train_step(
        engine.shard(next(batches)), lambda model, batch: model(**batch).loss, count=_labelled
    )


def _labelled(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED).sum())


def accelerate(setup: Setup) -> Step:
    return _under_accelerate(setup, _transformers_model(setup), setup.batches(_for_transformers))


def padding_free(setup: Setup) -> Step:
    """Under Accelerate, with Transformers' collator that lays the rows end to end."""
    from transformers import DataCollatorWithFlattening

    def flatten(batch: Batch) -> Batch:
        batch = _for_transformers(batch)
        rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].sum(1), strict=True)
        samples = [{"input_ids": ids[:n].tolist(), "labels": labels[:n].tolist()} for ids, labels, n in rows]
        return DataCollatorWithFlattening()(samples)

    return _under_accelerate(setup, _transformers_model(setup), setup.batches(flatten))


def liger(setup: Setup) -> Step:
    """Under Accelerate, with Liger's Triton kernels for Llama, which need a GPU."""
    if accel.get_accelerator().capabilities.host_memory:
        raise RuntimeError("Liger's kernels need a GPU.")
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = _transformers_model(setup)
    apply_liger_kernel_to_llama(model=model)
    return _under_accelerate(setup, model, setup.batches(_for_transformers))


def _under_accelerate(setup: Setup, model: nn.Module, batches: Iterator[Batch]) -> Step:
    from accelerate import Accelerator

    mixed = "no" if setup.precision == "fp32" else setup.precision
    on_cpu = accel.get_accelerator().device.type == "cpu"
    accelerator = Accelerator(device_placement=False, mixed_precision=mixed, cpu=on_cpu)
    model, optimizer = accelerator.prepare(model, _adamw(model))

    def step() -> Tensor:
        loss = model(**_on_device(next(batches))).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def deepspeed(setup: Setup) -> Step:
    """ZeRO 0 with torch's fused AdamW: on one device the higher stages only add copies."""
    from accel.backends.deepspeed import load

    hw = accel.get_accelerator()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    config = {
        "train_batch_size": setup.workload.batch,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": setup.precision == "bf16"},
        "steps_per_print": 10**9,
    }
    library = load(hw.device_type)
    model, batches = _transformers_model(setup), setup.batches(_for_transformers)
    engine = library.initialize(model=model, optimizer=_adamw(model), config=config)[0]

    def step() -> Tensor:
        loss = engine(**_on_device(next(batches))).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def plain_eager(setup: Setup, compiled: bool = False) -> Step:
    hw, model, batches = accel.get_accelerator(), _plain_model(setup), setup.batches(_for_plain)
    optimizer = _adamw(model)
    forward = model
    if compiled and setup.workload.model == "llama":
        # Its 30 blocks share one compilation.
        for block in model.blocks:
            block.compile()
    elif compiled:
        forward = torch.compile(model)

    def step() -> Tensor:
        with hw.autocast(setup.precision):
            loss = forward(**_on_device(next(batches)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def plain_compiled(setup: Setup) -> Step:
    return plain_eager(setup, compiled=True)


def plain_prepared(setup: Setup) -> Step:
    """A user's own model under `accel.prepare`, to set against `plain_eager`."""
    engine = accel.prepare(_plain_model(setup), lr=LR, clip=CLIP, precision=setup.precision)
    batches = setup.batches(_for_plain)
    return lambda: engine.train_step(engine.shard(next(batches)), lambda model, batch: model(**batch))


def accel_lamb(setup: Setup) -> Step:
    return accel.optim.Lamb(_bert_base(), lr=LR, eps=1e-6, weight_decay=0.01).step


def timm_lamb(setup: Setup) -> Step:
    """Without the clipping that it does by default, and ours leaves to the engine."""
    # timm's packages import torchvision as they start, which its optimizer does not need.
    for package in ("timm", "timm.optim"):
        if (spec := find_spec(package)) is None:
            raise ModuleNotFoundError(f"No module named {package!r}")
        sys.modules[package] = module_from_spec(spec)
    from timm.optim.lamb import Lamb

    return Lamb(_bert_base(), lr=LR, eps=1e-6, weight_decay=0.01, max_grad_norm=None).step


def matmul(setup: Setup) -> Step:
    """The yardstick: torch's own matmul of two large matrices."""
    hw = accel.get_accelerator()
    dtype = torch.float32 if setup.precision == "fp32" else torch.bfloat16
    a, b, out = torch.randn(3, matmul_side(), matmul_side()).to(hw.device, dtype)

    def step() -> None:
        torch.mm(a, b, out=out)

    return step


def matmul_side() -> int:
    return 2048 if accel.get_accelerator().capabilities.host_memory else 8192


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    fused = "torch-fused" in accel.get_accelerator().capabilities.optimizer_kernels
    return torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0, fused=fused or None)


def _on_device(batch: Batch) -> Batch:
    device = accel.get_accelerator().device
    return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}


def _transformers_model(setup: Setup) -> Any:
    """With SDPA, no cache, and torch's GELU kernel where GPT-2's default is a chain of operations."""
    import transformers

    accel.models.export(setup.builder(), setup.folder / "model")
    family = setup.workload.model
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    options = {"activation_function": "gelu_pytorch_tanh"} if family == "gpt2" else {}
    model = auto.from_pretrained(setup.folder / "model", attn_implementation="sdpa", **options)
    model.config.use_cache = False
    # Loaded weights are views of the mapped file, which are not aligned as a fresh tensor is.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model.to(accel.get_accelerator().device).train()


def _for_transformers(batch: Batch) -> Batch:
    if "masked_positions" in batch:
        return {name: tensor for name, tensor in batch.items() if name != "masked_positions"}
    if "attention_mask" in batch:
        return batch | {"labels": batch["labels"].roll(1, 1)}
    return batch | {"shift_labels": batch["labels"]}


def _plain_model(setup: Setup) -> nn.Module:
    builder = setup.builder()
    model = (PlainLlama if setup.workload.model == "llama" else PlainModel)(builder.config)
    for name, parameter in model.named_parameters():
        parameter.data = builder.weight(name)
    return model.to(accel.get_accelerator().device)


def _for_plain(batch: Batch) -> Batch:
    batch.pop("masked_positions", None)
    if "attention_mask" not in batch:
        return batch
    return batch | {"masked": (batch["labels"].flatten() != IGNORED).nonzero()[:, 0]}


def _bert_base() -> list[Tensor]:
    """The 199 tensors of BERT-base as Google published it, with gradients."""
    width, mlp = 768, 3072
    norm, square = [(width,)] * 2, [(width, width), (width,)]
    layer = [*square * 4, *norm, (mlp, width), (mlp,), (width, mlp), (width,), *norm]
    shapes = [(30522, width), (512, width), (2, width), *norm, *layer * 12, *square]
    device = accel.get_accelerator().device
    params = [torch.empty(shape).uniform_(-0.03, 0.03).to(device).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1e-3, 1e-3)
    return params
