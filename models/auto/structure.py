"""What the modules of one of Transformers' models tell: its blocks, their linear layers and their sizes."""

from collections.abc import Iterable

from torch import nn

from accel.models.auto import library
from accel.models.auto.config import TransformersConfig
from accel.plan.shape import Architecture


def blocks_name(model: nn.Module) -> str | None:
    """The list of modules that holds the most parameters; in a multimodal model, of its language model."""
    text = type(model.config.get_text_config())  # type: ignore[operator, union-attr]
    lists = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList):
            config = vars(model.get_submodule(name.rpartition(".")[0])).get("config")
            lists[name] = config is None or isinstance(config, text), _count([module])
    return max(lists, key=lists.__getitem__, default=None)


def linear_layers(model: nn.Module) -> dict[str, bool]:
    """Each linear layer of the blocks by its name, and whether it stores its weight as [in, out]."""
    blocks, transposed = blocks_name(model), library.load_transformers().Conv1D
    return {
        name: type(module) is transposed
        for name, module in (model.get_submodule(blocks).named_modules(prefix=blocks) if blocks else ())
        # A router of experts may subclass Linear, though it returns more than the matmul.
        if type(module) is transposed or (isinstance(module, nn.Linear) and not _is_router(name, module))
    }


def architecture_of(model: nn.Module, config: TransformersConfig) -> Architecture | None:
    """None where the rows' length is unknown, or the model is no transformer with a vocabulary head."""
    hidden, heads, name = config.size("hidden_size"), config.size("num_attention_heads"), blocks_name(model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
    if not (config.seq_len and hidden and heads and name and config.vocab_size) or head is None:
        return None
    blocks = list(model.get_submodule(name).children())
    inside = [name for name, _ in blocks[-1].named_parameters()]
    mlp = config.size("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * hidden
    if experts := config.size("num_experts_per_tok"):
        mlp = experts * (config.size("moe_intermediate_size") or mlp)
    block, tables = _count(blocks) // len(blocks), _count([embedding])
    return Architecture(
        family=config.family,
        layers=len(blocks),
        hidden=hidden,
        heads=heads,
        kv_heads=config.size("num_key_value_heads") or heads,
        mlp=mlp,
        vocab=config.vocab_size,
        seq_len=config.seq_len,
        gated_mlp=any("gate" in name or ".w3." in name for name in inside),
        dropout=config.dropout or 0.0,
        vocabulary_head=True,
        tied=head.weight is embedding.weight,
        block_parameters=block,
        embedding_parameters=tables,
        head_parameters=_count([model]) - tables - block * len(blocks),
        head_size=config.size("head_dim"),
        rotary=any(name.endswith("inv_freq") for name, _ in model.named_buffers()),
        query_key_norm=any(".q_norm." in name for name in inside),
        own_layers=False,
    )


def _is_router(name: str, module: nn.Module) -> bool:
    return type(module) is not nn.Linear and name.endswith((".router", ".gate"))


def _count(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())
