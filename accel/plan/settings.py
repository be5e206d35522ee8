"""Every setting, once. The flags, the config file, `accel.prepare` and the docs all read this class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# About the largest number that fp32 holds.
_FP32 = 3e38


def _setting(default: Any, group: str, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"group": group, "help": help, **rules})


@dataclass(frozen=True)
class Settings:
    """None means that the planner, the preset or the data decides."""

    model: str = _setting("gpt2", "model", "model family", choices=("gpt2", "neox", "internlm", "bert"))
    preset: str | None = _setting(None, "model", "a named size, such as GPT2_1B")
    from_: str | None = _setting(
        None, "model", "a Hugging Face folder or name, or a run folder, to start from"
    )
    layers: int | None = _setting(None, "model", "transformer blocks", least=1)
    hidden: int | None = _setting(None, "model", "model width", least=1)
    heads: int | None = _setting(None, "model", "attention heads", least=1)
    kv_heads: int | None = _setting(None, "model", "key and value heads, for grouped queries", least=1)
    seq_len: int | None = _setting(None, "model", "tokens in a row", least=1)
    dropout: float | None = _setting(None, "model", "dropout probability (default 0)", least=0, below=1)
    soft_prompt: int = _setting(
        0, "model", "train this many prompt vectors and freeze the rest", least=0, bare=10
    )
    soft_prompt_init: str | None = _setting(None, "model", "text whose embeddings start the soft prompt")
    lora: int = _setting(0, "model", "train low-rank adapters of this rank and freeze the rest", least=0)
    lora_alpha: float | None = _setting(
        None, "model", "LoRA's scale times its rank (default twice the rank)", above=0
    )

    task: str | None = _setting(
        None,
        "data",
        "what to learn (default lm; mlm for bert)",
        choices=("lm", "chat", "mlm", "pretrain", "classify", "regress", "multitask"),
    )
    data: tuple[str, ...] = _setting((), "data", "files, folders or globs")
    split: tuple[float, float, float] = _setting(
        (90.0, 5.0, 5.0),
        "data",
        "shares of the data, in file order",
        least=0,
        names=("TRAIN", "VALID", "TEST"),
    )
    tokenizer: str | None = _setting(None, "data", "bytes, chars, or a Hugging Face name or folder")
    text_column: str = _setting("text", "data", "the column or key that holds the text")
    label_column: str = _setting("label", "data", "the column or key that holds the label")
    valid_data: tuple[str, ...] = _setting((), "data", "files, folders or globs to validate on")
    test_data: tuple[str, ...] = _setting((), "data", "files, folders or globs to test on")
    file_splits: bool = _setting(True, "data", "take files named train, validation and test as those parts")
    token_type: str | None = _setting(
        None,
        "data",
        "type of the ids in flat .bin files (default uint16)",
        choices=("uint8", "uint16", "int32", "uint32", "int64"),
    )
    chat_template: str | None = _setting(None, "data", "a Jinja file, or a model whose chat template to use")
    separate_documents: bool = _setting(
        False, "data", "keep attention and positions inside each document of a packed row"
    )

    batch: int | None = _setting(None, "training", "rows in a step, over all ranks", least=1)
    micro_batch: int | None = _setting(None, "training", "rows in one forward pass on one rank", least=1)
    accumulation: int | None = _setting(None, "training", "micro-batches in a step on one rank", least=1)
    steps: int | None = _setting(None, "training", "length of the run and of its schedule", least=1)
    seed: int = _setting(0, "training", "seed of the weights, the data order and dropout", least=0)

    optimizer: str | Callable[..., Any] = _setting(  # noqa: RUF009
        "adamw", "optimizer", "update rule", choices=("adamw", "adam", "lamb", "bert-adam", "apex-lamb")
    )
    optimizer_kernel: str = _setting(
        "auto",
        "optimizer",
        "implementation of the update rule",
        choices=(
            "auto",
            "multi-tensor",
            "torch-fused",
            "apex-fused",
            "npu-fused",
            "deepspeed-fused",
            "deepspeed-cpu",
        ),
    )
    lr: float = _setting(1e-3, "optimizer", "peak learning rate", least=0, below=_FP32)
    min_lr: float = _setting(0.0, "optimizer", "rate at the end of a linear or cosine schedule", least=0)
    schedule: str = _setting(
        "constant", "optimizer", "rate after the warm-up", choices=("constant", "linear", "cosine")
    )
    warmup: int = _setting(0, "optimizer", "steps of warm-up", least=0)
    weight_decay: float = _setting(
        0.0, "optimizer", "decay of matrices; biases and norms get none", least=0, below=_FP32
    )
    betas: tuple[float, float] = _setting(
        (0.9, 0.999), "optimizer", "decay of the two moments", least=0, below=1, names=("B1", "B2")
    )
    eps: float | None = _setting(
        None, "optimizer", "added to the denominator (1e-8; bert-adam 1e-6)", least=0
    )
    bias_correction: bool = _setting(True, "optimizer", "correct the moments' start from zero")
    min_coeff: float = _setting(0.01, "optimizer", "LAMB's smallest trust ratio", least=0)
    max_coeff: float = _setting(10.0, "optimizer", "LAMB's largest trust ratio", least=0)
    clip: float = _setting(0.0, "optimizer", "largest gradient norm; 0 for no clipping", least=0)

    backend: str | None = _setting(None, "hardware", "cuda, npu, cpu, sim-cuda, sim-npu or a plug-in's name")
    precision: str = _setting(
        "auto", "hardware", "number format", choices=("auto", "fp32", "bf16", "fp16", "fp16-master")
    )
    loss_scale: float = _setting(
        0.0, "hardware", "a fixed fp16 loss scale; 0 for a dynamic one", least=0, below=_FP32
    )
    initial_loss_scale: float = _setting(
        65536.0, "hardware", "where a dynamic scale starts", least=1, below=_FP32
    )
    min_loss_scale: float = _setting(1.0, "hardware", "floor of a dynamic scale", least=0)
    loss_scale_window: int = _setting(1000, "hardware", "good steps before the scale doubles", least=1)
    loss_scale_hysteresis: int = _setting(1, "hardware", "overflows before the scale halves", least=1)
    tf32: bool = _setting(False, "hardware", "let fp32 matrix products round their inputs to TF32")
    compile: bool = _setting(False, "hardware", "compile the model with torch.compile")
    fuse: bool | None = _setting(
        None,
        "hardware",
        "give a Transformers model accel's attention, loss and kernels (default on in accel train)",
    )
    kernels: bool = _setting(True, "hardware", "use the backend's own kernels for layers and the loss")
    checkpoint_activations: bool = _setting(False, "hardware", "recompute each block in the backward pass")
    offload_activations: bool = _setting(False, "hardware", "keep saved activations in host memory")
    tile_linear: int = _setting(
        1, "hardware", "compute each linear layer in this many tiles", least=1, below=2**16
    )

    nproc: int | None = _setting(None, "parallel", "processes on this machine", least=1)
    engine: str = _setting(
        "auto",
        "parallel",
        "how ranks share the work",
        choices=("auto", "single", "ddp", "apex-ddp", "fsdp", "deepspeed", "model-parallel"),
    )
    zero: int | None = _setting(None, "parallel", "ZeRO stage", choices=(0, 1, 2, 3))
    offload: str = _setting(
        "none",
        "parallel",
        "what ZeRO keeps in host memory",
        choices=("none", "optimizer", "parameters", "all"),
        bare="optimizer",
    )
    pipeline: int = _setting(1, "parallel", "pipeline stages", least=0)
    tensor_parallel: int = _setting(1, "parallel", "ranks that split each layer", least=0)
    shards: int | None = _setting(
        None, "parallel", "ranks that fsdp shards one copy over; further ranks hold replicas", least=1
    )
    bucket_mb: float = _setting(25.0, "parallel", "MiB of gradients in one all-reduce", above=0, below=2**40)
    message_size: int | None = _setting(
        None, "parallel", "the same in elements, as apex counts it", least=1, below=2**58
    )
    delay_allreduce: bool = _setting(False, "parallel", "reduce once, after the whole backward pass")
    find_unused_parameters: bool = _setting(True, "parallel", "allow parameters that a step does not use")

    out: str | None = _setting(None, "run", "the run folder")
    resume: bool = _setting(False, "run", "continue the run in --out, or start it if there is none")
    stop_at: int | None = _setting(None, "run", "stop after this step with a checkpoint", least=1)
    save_every: int = _setting(0, "run", "steps between checkpoints; 0 to save by the clock", least=0)
    eval_every: int = _setting(0, "run", "steps between validations; 0 for the last step only", least=0)
    keep: int = _setting(3, "run", "newest checkpoints to keep, beside the best", least=1)
    max_restarts: int = _setting(0, "run", "times to resume by itself after a rank dies or hangs", least=0)
    tracker: tuple[str, ...] = _setting(
        (), "run", "where else to send metrics", choices=("tensorboard", "wandb")
    )
    job_name: str | None = _setting(None, "run", "the run's name in a tracker (default: the folder's)")
    wandb_project: str = _setting("accel", "run", "wandb project")
    wandb_group: str | None = _setting(None, "run", "wandb group, with one run per rank")
    wandb_team: str | None = _setting(None, "run", "wandb team")
    save_minutes: float = _setting(
        30.0, "run", "minutes between checkpoints without --save-every; 0 for none", least=0
    )
    eval_rows: int = _setting(0, "run", "most rows of a part to evaluate; 0 for all", least=0)
    # Under NCCL's ten minutes, after which the ranks that wait would fail without naming the one at fault.
    hang_timeout: float = _setting(
        480.0, "run", "seconds without progress after which a rank is hung; 0 for never", least=0
    )

    config: str | None = _setting(None, "files", "a JSON, YAML or TOML file of these settings")
    deepspeed_config: str | Mapping[str, Any] | None = _setting(None, "files", "a DeepSpeed config file")
