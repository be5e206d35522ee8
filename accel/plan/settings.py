"""Every setting, once, in groups. The flags, the config file, `accel.prepare` and the docs all read them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from accel.backends.optimizer_kernels import OPTIMIZER_KERNELS, OPTIMIZERS
from accel.plan.engines import ENGINES, OFFLOADS

# About the largest number that fp32 holds.
_FP32 = 3e38

_Value = TypeVar("_Value")
_Group = TypeVar("_Group", bound=type)


class TorchOptimizer(Protocol):
    """A torch optimizer, as far as the planner needs to know one."""

    param_groups: list[dict[str, Any]]


OptimizerChoice = str | TorchOptimizer | Sequence[TorchOptimizer] | Callable[..., TorchOptimizer]


def _setting(default: _Value, help: str, **limits: object) -> _Value:
    """`limits` are those of `values.Limits`, and `bare`, the value of a flag that is given none."""
    return field(default=default, metadata={"help": help, **limits})


def _group(name: str) -> Callable[[_Group], _Group]:
    """Records the group's name in each field, for `--help` and for callers that act on some groups only."""

    def label(group: _Group) -> _Group:
        for each in fields(group):
            each.metadata = MappingProxyType({"group": name, **each.metadata})
        return group

    return label


@_group("model")
@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Which model `accel train` builds."""

    model: str = _setting(
        "gpt2",
        "model family; with --from, transformers uses Transformers' own class",
        usual=("gpt2", "neox", "internlm", "bert", "transformers"),
    )
    preset: str | None = _setting(None, "a named size, such as GPT2_1B")
    from_: str | None = _setting(None, "a Hugging Face folder or name, or a run folder, to start from")
    layers: int | None = _setting(None, "transformer blocks", least=1)
    hidden: int | None = _setting(None, "model width", least=1)
    heads: int | None = _setting(None, "attention heads", least=1)
    kv_heads: int | None = _setting(None, "key and value heads, for grouped queries", least=1)
    seq_len: int | None = _setting(None, "tokens in a sample", least=1)
    dropout: float | None = _setting(None, "dropout probability (default 0)", least=0, below=1)
    soft_prompt: int = _setting(0, "train this many prompt vectors and freeze the rest", least=0, bare=10)
    soft_prompt_init: str | None = _setting(None, "text whose embeddings start the soft prompt")
    lora: int = _setting(0, "train low-rank adapters of this rank and freeze the rest", least=0)
    lora_alpha: float | None = _setting(None, "LoRA's scale times its rank (default twice the rank)", above=0)


@_group("data")
@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """What `accel train` reads, and how."""

    task: str | None = _setting(
        None,
        "what to learn (default lm; mlm for bert)",
        choices=("lm", "chat", "mlm", "pretrain", "classify", "regress", "multitask"),
    )
    data: tuple[str, ...] = _setting((), "files, folders or globs")
    split: tuple[float, float, float] = _setting(
        (90.0, 5.0, 5.0),
        "shares of the data, in file order",
        least=0,
        names=("TRAIN", "VALID", "TEST"),
    )
    tokenizer: str | None = _setting(None, "bytes, chars, or a Hugging Face name or folder")
    text_column: str = _setting("text", "the column or key that holds the text")
    label_column: str = _setting("label", "the column or key that holds the label")
    valid_data: tuple[str, ...] = _setting((), "files, folders or globs to validate on")
    test_data: tuple[str, ...] = _setting((), "files, folders or globs to test on")
    file_splits: bool = _setting(True, "take files named train, validation and test as those parts")
    token_type: str | None = _setting(
        None,
        "type of the ids in flat .bin files (default uint16)",
        choices=("uint8", "uint16", "int32", "uint32", "int64"),
    )
    chat_template: str | None = _setting(None, "a Jinja file, or a model whose chat template to use")
    separate_documents: bool = _setting(
        False, "keep attention and positions inside each document of a packed sample"
    )


@_group("training")
@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The size of a step and the length of the run."""

    batch: int | None = _setting(None, "samples in a step, over all ranks", least=1)
    micro_batch: int | None = _setting(None, "samples in one forward pass on one rank", least=1)
    accumulation: int | None = _setting(None, "micro-batches in a step on one rank", least=1)
    steps: int | None = _setting(None, "length of the run and of its schedule", least=1)
    seed: int = _setting(0, "seed of the weights, the data order and dropout", least=0)


@_group("optimizer")
@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The optimizer and its learning-rate schedule."""

    optimizer: OptimizerChoice = _setting("adamw", "the optimizer", choices=OPTIMIZERS)  # noqa: RUF009
    optimizer_kernel: str = _setting(
        "auto", "implementation of the optimizer", usual=("auto", *OPTIMIZER_KERNELS)
    )
    lr: float = _setting(1e-3, "peak learning rate", least=0, below=_FP32)
    min_lr: float = _setting(0.0, "learning rate at the end of a linear or cosine schedule", least=0)
    schedule: str = _setting(
        "constant", "learning rate after the warm-up", choices=("constant", "linear", "cosine")
    )
    warmup: int = _setting(0, "steps of warm-up", least=0)
    weight_decay: float = _setting(0.0, "decay of matrices; biases and norms get none", least=0, below=_FP32)
    betas: tuple[float, float] = _setting(
        (0.9, 0.999), "decay of the two moments", least=0, below=1, names=("B1", "B2")
    )
    eps: float | None = _setting(None, "added to the denominator (1e-8; bert-adam 1e-6)", least=0)
    bias_correction: bool = _setting(True, "correct the moments' start from zero")
    min_coeff: float = _setting(0.01, "LAMB's smallest trust ratio", least=0)
    max_coeff: float = _setting(10.0, "LAMB's largest trust ratio", least=0)
    clip: float = _setting(0.0, "largest gradient norm; 0 for no clipping", least=0)


@_group("hardware")
@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    """The backend, the precision, the kernels and what saves memory."""

    backend: str | None = _setting(None, "cuda, npu, cpu, sim-cuda, sim-npu or a plug-in's name")
    precision: str = _setting(
        "auto", "number format", choices=("auto", "fp32", "bf16", "fp16", "fp16-master")
    )
    loss_scale: float = _setting(0.0, "a fixed fp16 loss scale; 0 for a dynamic one", least=0, below=_FP32)
    initial_loss_scale: float = _setting(65536.0, "where a dynamic scale starts", least=1, below=_FP32)
    min_loss_scale: float = _setting(1.0, "floor of a dynamic scale", least=0)
    loss_scale_window: int = _setting(1000, "good steps before the scale doubles", least=1)
    loss_scale_hysteresis: int = _setting(1, "overflows before the scale halves", least=1)
    tf32: bool = _setting(False, "let fp32 matmuls round their inputs to TF32")
    compile: bool = _setting(False, "compile the model with torch.compile")
    fuse: bool | None = _setting(
        None,
        "give a Transformers model accel's attention, loss and kernels (default on in accel train)",
    )
    kernels: bool = _setting(True, "use the backend's own kernels for layers and the loss")
    checkpoint_activations: bool = _setting(False, "recompute each block in the backward pass")
    offload_activations: bool = _setting(False, "keep saved activations in host memory")
    tile_linear: int = _setting(1, "compute each linear layer in this many tiles", least=1, below=2**16)


@_group("parallel")
@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    """How the ranks share the work."""

    nproc: int | None = _setting(None, "processes on this machine", least=1)
    engine: str = _setting("auto", "how ranks share the work", choices=("auto", *ENGINES))
    zero: int | None = _setting(None, "ZeRO stage", choices=(0, 1, 2, 3))
    offload: str = _setting("none", "what ZeRO keeps in host memory", choices=OFFLOADS, bare="optimizer")
    pipeline: int = _setting(1, "pipeline stages", least=0)
    tensor_parallel: int = _setting(1, "ranks that split each layer", least=0)
    shards: int | None = _setting(
        None, "ranks that fsdp shards one copy over; further ranks hold replicas", least=1
    )
    bucket_mb: float = _setting(25.0, "MiB of gradients in one all-reduce", above=0, below=2**40)
    message_size: int | None = _setting(None, "the same in elements, as apex counts it", least=1, below=2**58)
    delay_allreduce: bool = _setting(False, "reduce once, after the whole backward pass")
    find_unused_parameters: bool = _setting(True, "allow parameters that a step does not use")

    @property
    def offloads_optimizer(self) -> bool:
        return self.offload in ("optimizer", "all")

    @property
    def offloads_parameters(self) -> bool:
        return self.offload in ("parameters", "all")


@_group("run")
@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The run folder, checkpoints, evaluation and trackers."""

    out: str | None = _setting(None, "the run folder")
    resume: bool = _setting(False, "continue the run in --out, or start it if there is none")
    stop_at: int | None = _setting(None, "stop after this step with a checkpoint", least=1)
    save_every: int = _setting(0, "steps between checkpoints; 0 to save by the clock", least=0)
    eval_every: int = _setting(0, "steps between validations; 0 for the last step only", least=0)
    keep: int = _setting(3, "newest checkpoints to keep, beside the best", least=1)
    max_restarts: int = _setting(0, "times to resume by itself after a rank dies or hangs", least=0)
    tracker: tuple[str, ...] = _setting((), "where else to send metrics", choices=("tensorboard", "wandb"))
    job_name: str | None = _setting(None, "the run's name in a tracker (default: the folder's)")
    wandb_project: str = _setting("accel", "wandb project")
    wandb_group: str | None = _setting(None, "wandb group, with one run per rank")
    wandb_team: str | None = _setting(None, "wandb team")
    save_minutes: float = _setting(
        30.0, "minutes between checkpoints without --save-every; 0 for none", least=0
    )
    eval_rows: int = _setting(0, "most samples of a part to evaluate; 0 for all", least=0)
    # Under NCCL's ten minutes, after which the ranks that wait would fail without naming the one at fault.
    hang_timeout: float = _setting(
        480.0, "seconds without progress after which a rank is hung; 0 for never", least=0
    )


@_group("files")
@dataclass(frozen=True, kw_only=True)
class FileSettings:
    """Files that hold further settings."""

    config: str | None = _setting(None, "a JSON, YAML or TOML file of these settings")
    deepspeed_config: str | Mapping[str, object] | None = _setting(None, "a DeepSpeed config file")


# A dataclass lists the fields of its last base first.
@dataclass(frozen=True, kw_only=True)
class Settings(
    FileSettings,
    RunSettings,
    ParallelSettings,
    HardwareSettings,
    OptimizerSettings,
    TrainingSettings,
    DataSettings,
    ModelSettings,
):
    """What is asked for: all groups, under flat names. None means that the planner or the data decides."""


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(Settings):
    """What the planner decided. Nothing that is its to decide is still None or "auto".

    The sizes of the batch and `steps` stay None where a script decides them by what it passes to each step.
    """

    backend: str = field()
    eps: float = field()
    fuse: bool = field()
    zero: int = field()
    shards: int = field()

    @classmethod
    def of(cls, settings: Settings) -> "ResolvedSettings":
        return cls(**vars(settings))
