"""Which of Transformers' causal language models `accel train --from` handles, each shrunk to a few layers.

    python -m benchmarks.transformers_classes [MODEL_TYPE ...]

Transformers itself is the reference for the weights, the loss, separate documents, greedy text and the
export. A class that cannot be shrunk by changing its config's sizes, or that then fails in plain
Transformers, is counted as not tried.
"""

import os
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from accel.errors import ModelError
from accel.models import export, generate
from accel.models.auto.calling import NextTokenLoss, separates_documents
from accel.models.auto.causal import open_causal_lm

SIZES = {
    "vocab_size vocab_size_per_layer_input": 99,
    "hidden_size d_model n_embd embedding_size word_embed_proj_dim attention_hidden_size lru_width": 64,
    "intermediate_size ffn_dim ffn_hidden_size moe_intermediate_size expert_ffn_hidden_size": 32,
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dff": 32,
    "num_hidden_layers n_layer n_layers num_layers": 4,
    "num_attention_heads n_head n_heads num_key_value_heads": 4,
    "head_dim kv_lora_rank q_lora_rank v_head_dim qk_rope_head_dim qk_nope_head_dim rotary_dim": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k": 2,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id": 1,
    "num_kv_shared_layers": 0,
    "mamba_n_heads": 8,
    "mamba_d_head global_head_dim": 16,
    "mamba_chunk_size chunk_size mamba_d_state state_size": 8,
}
SMALL = {key: value for keys, value in SIZES.items() for key in keys.split()}
FILLED = ("head_dim", "num_key_value_heads", "num_experts_per_tok")
MOST_PARAMETERS = 5 * 10**6
IDS = torch.randint(3, 99, (2, 13), generator=torch.Generator().manual_seed(0))
load = transformers.AutoModelForCausalLM.from_pretrained


def shrunk(values: dict) -> dict:
    layers = values.get("num_hidden_layers")
    small = {}
    for key, value in values.items():
        if key == "per_layer_config":
            continue
        if isinstance(value, dict):
            value = shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            value = value[:4]
        elif key in SMALL and (type(value) is int or (value is None and key in FILLED)):
            value = SMALL[key]
        small[key] = value
    return small


def save_small(model_type: str, folder: Path) -> None:
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(shrunk(default.to_dict()))
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("too large")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def plain_loss(model: torch.nn.Module, *spans: slice) -> torch.Tensor:
    logits = torch.cat([model(IDS[:, span], use_cache=False).logits for span in spans], dim=1)
    return F.cross_entropy(logits.flatten(0, 1), IDS[:, 1:].flatten())


def check(folder: Path, reference: torch.nn.Module) -> str:
    builder = open_causal_lm(folder / "in")
    model, loss = builder().eval(), NextTokenLoss(builder.config)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    whole, start = (model(ids, use_cache=False).logits[:, :5] for ids in (IDS, IDS[:, :5]))
    assert torch.allclose(whole, start, atol=1e-3), "it sees later tokens"
    batch = {"input_ids": IDS[:, :-1], "labels": IDS[:, 1:]}
    torch.testing.assert_close(loss(model, batch)["loss"], plain_loss(reference, slice(0, 12)))
    if separates := separates_documents(builder.config):
        batch["document_ids"] = (torch.arange(12) >= 5).long().expand(2, -1)
        torch.testing.assert_close(loss(model, batch)["loss"], plain_loss(reference, slice(5), slice(5, 12)))
    text = IDS[:1, :5]
    for _ in range(3):
        text = torch.cat([text, reference(text, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    written = generate(model, IDS[:1, :5].tolist(), max_tokens=3, temperature=0, stop_at_eos=False)
    assert written == text[:, 5:].tolist(), "another text"
    export(builder, folder / "out")
    reference, model = load(folder / "out"), load(folder / "in")
    torch.testing.assert_close(reference.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(plain_loss(reference, slice(12)), plain_loss(model, slice(12)))
    return "agrees" if separates else "agrees, and refuses --separate-documents"


def outcome(model_type: str, folder: Path) -> str:
    try:
        torch.manual_seed(0)
        save_small(model_type, folder / "in")
        reference = load(folder / "in", dtype=torch.float32)
        assert plain_loss(reference, slice(0, 12)).isfinite()
        reference(IDS, use_cache=True)
    except Exception:
        return "not tried"
    try:
        return check(folder, reference)
    except Exception as error:
        print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
        return "refused" if isinstance(error, ModelError) else "FAILS"


def main() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            results[outcome(model_type, Path(folder))].append(model_type)
    print(f"\nTransformers {transformers.__version__}")
    for result, names in sorted(results.items()):
        print(f"{result} ({len(names)}): {' '.join(names)}")


if __name__ == "__main__":
    main()
