"""How a model family describes itself. The rest of accel knows the families only through this."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from accel.models.config import ModelConfig
    from accel.models.transformer import Transformer


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one `model_type` of Hugging Face stores a family's models.

    Attributes:
        model_type: Its name in `config.json`.
        classes: What the names of its Transformers classes start with.
        keys: Each field of `ModelConfig`, to its key in `config.json` and the default for that key.
        modules: Each of our modules, to its name in the files. `{}` stands for a block's number. Where the
            files keep queries, keys and values apart, `attention.qkv` has three names.
        fixed: Options that change the maths, to the one value that the family implements.
        base: The prefix that names lack in a file which was saved without a head.
        language_model: What the name of its causal language model's class ends with.
        stacked_qkv: Whether one tensor holds all queries, then all keys, then all values. Otherwise a single
            tensor has our order, which is group by group.
        transposed: Whether the blocks' matrices are stored as [in, out].
        head_bias: A further name under which the vocabulary head's bias is stored.
        respellings: Parts of names that some releases of Transformers wrote, to their usual spelling.
        has_own_code: Whether the published models name their own code (`auto_map`), which is not needed.
    """

    model_type: str
    classes: str
    keys: Mapping[str, tuple[str, object]]
    modules: Mapping[str, str | tuple[str, ...]]
    fixed: Mapping[str, object] = field(default_factory=dict)
    base: str = "model"
    language_model: str = "ForCausalLM"
    stacked_qkv: bool = False
    transposed: bool = False
    head_bias: str | None = None
    respellings: Mapping[str, str] = field(default_factory=dict)
    has_own_code: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to a family.

    Attributes:
        build: Makes the model from its config. The builder fills in the weights.
        defaults: Fields of `ModelConfig` that differ from its defaults, and `vocab_size`.
        formats: The Hugging Face formats that it reads. It is exported in the first.
        tasks: What it can learn. The first is the default.
        aliases: Other names for it.
        causal: Whether a token attends only to earlier ones.
        norm_first: Whether a norm comes before each sublayer, and none after the sum.
        grouped_queries: Whether it takes fewer key and value heads than query heads.
        block_kernel: Whether its block offers itself to a backend's kernel for a whole block.
        mlp_size: The default width of the MLP, from the model's width and its heads.
        presets: Published models, as fields of `ModelConfig`: `hidden`, `seq_len`, `layers`, `heads` and any
            others.
    """

    build: Callable[[ModelConfig], Transformer]
    defaults: Mapping[str, object]
    formats: tuple[Format, ...] = ()
    tasks: tuple[str, ...] = ("lm", "classify", "regress")
    aliases: tuple[str, ...] = ()
    causal: bool = True
    norm_first: bool = True
    grouped_queries: bool = False
    block_kernel: bool = False
    mlp_size: Callable[[int, int], int] = lambda hidden, heads: 4 * hidden
    presets: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


def size_keys(
    *, vocab_size: int, hidden: int, layers: int, heads: int, mlp: int, max_positions: int
) -> dict[str, tuple[str, object]]:
    """For `Format.keys`: the keys that most formats have for their sizes, with these defaults."""
    return {
        "vocab_size": ("vocab_size", vocab_size),
        "hidden": ("hidden_size", hidden),
        "layers": ("num_hidden_layers", layers),
        "heads": ("num_attention_heads", heads),
        "mlp": ("intermediate_size", mlp),
        "max_positions": ("max_position_embeddings", max_positions),
    }
