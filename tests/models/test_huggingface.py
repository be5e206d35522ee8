import json
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from accel.errors import AccelError, ModelError
from accel.models import export, from_pretrained
from accel.models.builder import ModelBuilder, pretrained_builder
from accel.models.huggingface.configs import read_config, write_config
from tests.models.tiny import FAMILIES, FAMILY_TASKS, VOCAB, assert_same, batch_for, padded, scramble, tiny

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
}
MLP = {"intermediate_size": 40}


def theirs(name, **options):
    kind = getattr(transformers, name)
    return scramble(kind(kind.config_class(**SIZES, **options))).eval()


def assert_same_logits(ours, reference):
    ids, keep = padded()
    types = {"token_type_ids": ids % 2} if ours.config.family == "bert" else {}
    actual, expected = ours(ids, keep, **types), reference(input_ids=ids, attention_mask=keep, **types)[0]
    assert_same(actual, expected)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GPT2LMHeadModel", {}),
        ("GPT2LMHeadModel", {"n_inner": 40, "activation_function": "gelu", "tie_word_embeddings": False}),
        ("GPT2ForSequenceClassification", {"num_labels": 3, "layer_norm_epsilon": 0.1}),
        ("GPTNeoXForCausalLM", MLP),
        ("GPTNeoXForCausalLM", MLP | {"rotary_pct": 0.125}),  # One feature of a head's eight.
        ("GPTNeoXForCausalLM", MLP | {"rotary_pct": 0.375, "rotary_emb_base": 50}),
        (
            "GPTNeoXForCausalLM",
            MLP | {"use_parallel_residual": False, "rotary_pct": 0.5, "rotary_emb_base": 50},
        ),
        ("GPTNeoXForSequenceClassification", MLP | {"num_labels": 1, "attention_bias": False}),
        ("LlamaForCausalLM", MLP | {"attention_bias": True}),
        (
            "LlamaForCausalLM",
            MLP | {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 50.0},
        ),
        ("LlamaForSequenceClassification", MLP | {"num_key_value_heads": 1, "attention_bias": True}),
        ("BertForMaskedLM", MLP),
        ("BertForMaskedLM", MLP | {"tie_word_embeddings": False, "type_vocab_size": 3}),
        ("BertForPreTraining", MLP),
        ("BertForSequenceClassification", MLP | {"num_labels": 3}),
        ("BertForSequenceClassification", MLP | {"num_labels": 1}),
    ],
)
@pytest.mark.filterwarnings("error:.*freshly initialised")
def test_their_random_weights_give_their_logits(tmp_path, name, options):
    reference = theirs(name, **options)
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    model = from_pretrained(tmp_path)
    assert not model.training
    assert_same_logits(model, reference)


def test_berts_pretraining_loss_is_theirs(tmp_path):
    reference, batch = theirs("BertForPreTraining", **MLP), batch_for("pretrain")
    reference.save_pretrained(tmp_path)
    loss = from_pretrained(tmp_path)(**batch)["loss"]
    del batch["masked_positions"]
    assert_same(loss, reference(next_sentence_label=batch.pop("next_sentence"), **batch).loss)


@pytest.mark.parametrize(("family", "task"), FAMILY_TASKS)
def test_an_export_loads_in_transformers_and_comes_back_unchanged(tmp_path, family, task):
    model = tiny(family, task=task, labels=["no", "sí", "?"], eos_id=0).eval()
    export(model, tmp_path, shard_bytes=20_000 if task in ("lm", "mlm") else 10**9)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(tmp_path).architectures[0])
    reference, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and (task == "multitask" or not report["unexpected_keys"])
    assert_same_logits(model, reference)
    again = from_pretrained(tmp_path)
    assert (again.config.task, again.config.labels) == (task, model.config.labels)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_internlms_own_checkpoint_loads(tmp_path):
    reference = theirs("LlamaForCausalLM", attention_bias=True, rope_theta=500.0, **MLP)
    weights = reference.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(weights, tmp_path / "model.safetensors")
    config = {
        "model_type": "internlm",
        "architectures": ["InternLMForCausalLM"],
        "auto_map": {"AutoModel": "modeling_internlm.InternLMForCausalLM"},
        "bias": True,
        "rotary": {"base": 500, "type": "dynamic"},
    }
    (tmp_path / "config.json").write_text(json.dumps(SIZES | MLP | config), "utf-8-sig")
    assert_same_logits(from_pretrained(tmp_path), reference)


def test_internlm2s_checkpoint_loads(tmp_path):
    reference = theirs("LlamaForCausalLM", num_key_value_heads=2, **MLP)
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    state = reference.state_dict()
    weights = {"model.norm.weight": state["model.norm.weight"]}
    weights |= {
        name.replace(old, new): state[name] for old, new in renames.items() for name in state if old in name
    }
    for layer in range(2):
        q, k, v = (state[f"model.layers.{layer}.self_attn.{part}_proj.weight"] for part in "qkv")
        weights[f"model.layers.{layer}.attention.wqkv.weight"] = torch.cat(
            [q[:16], k[:8], v[:8], q[16:], k[8:], v[8:]]
        )
    save_file(weights, tmp_path / "model.safetensors")
    config = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}
    config["rope_scaling"] = {"type": "dynamic", "factor": 2.0}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | MLP | config | {"num_key_value_heads": 2}))
    assert_same_logits(from_pretrained(tmp_path), reference)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPTNeoXForCausalLM"])
def test_dynamic_rope_scaling_gives_transformers_logits_up_to_the_last_position(tmp_path, name):
    share = {"partial_rotary_factor": 0.5} if "NeoX" in name else {}
    reference = theirs(name, rope_parameters={"rope_type": "dynamic", "factor": 2.5, **share}, **MLP)
    reference.save_pretrained(tmp_path)
    ids = torch.arange(1, 1 + SIZES["max_position_embeddings"])[None] % VOCAB
    assert_same(from_pretrained(tmp_path)(ids), reference(ids).logits)


def test_half_precision_and_gamma_beta_names_load(tmp_path):
    reference = theirs("BertForMaskedLM", **MLP).bfloat16()
    reference.save_pretrained(tmp_path)

    def old_names(weights):
        return {
            k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
            for k, v in weights.items()
        }

    edit_weights(tmp_path, old_names)
    assert_same_logits(from_pretrained(tmp_path), reference.float())


def test_a_missing_head_is_fresh_and_said_so(tmp_path):
    reference = theirs("GPT2Model")
    reference.save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match="no classifier.*freshly initialised"):
        model = from_pretrained(tmp_path / "base", task="classify", labels=["a", "b"])
    assert torch.equal(model.embedding.tokens.weight, reference.wte.weight)

    export(scramble(model), tmp_path / "tuned")
    assert torch.equal(
        from_pretrained(tmp_path / "tuned", labels=2).classifier.weight, model.classifier.weight
    )
    with pytest.warns(UserWarning, match="no classifier"):
        assert from_pretrained(tmp_path / "tuned", labels=["x", "y"]).classifier.weight.std() < 0.03


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "model_type", "mistral"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "auto_map", {"AutoModel": "custom.Model"}),
        ("neox", "rope_scaling", {"type": "linear", "factor": 2}),
        ("neox", "rotary_pct", 0),
        ("neox", "quantization_config", {"bits": 4}),
        ("internlm", "rope_parameters", {"rope_type": "llama3"}),
        ("internlm", "rope_scaling", {"type": "dynamic", "factor": 2, "original_max_position_embeddings": 4}),
        ("internlm", "rope_scaling", {"type": "dynamic", "alpha": 1000}),
        ("internlm", "partial_rotary_factor", 0.5),
        ("internlm", "mlp_bias", True),
        ("internlm", "head_dim", 16),
        ("internlm", "hidden_act", "gelu"),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "architectures", ["BertForTokenClassification"]),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(tmp_path, family, key, value):
    export(tiny(family), tmp_path)
    edit_config(tmp_path, **{key: value})
    with pytest.raises(ModelError, match=f"{key} = .* is not implemented"):
        from_pretrained(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "base", "0"]), inner)
    ),
    max_leaves=3,
)
CONFIGS = [write_config(tiny(family, task="classify").config) for family in FAMILIES]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(CONFIGS), st.data())
def test_any_value_in_a_config_gives_a_model_or_a_message(config, data):
    key = data.draw(st.sampled_from([*sorted(config), "rope_parameters", "rotary", "num_labels", "head_dim"]))
    try:
        read = read_config(config | {key: data.draw(JSON)})
    except ModelError as error:
        assert str(error).endswith(".")
    else:
        assert all(
            isinstance(flag, bool) for flag in (read.tied, read.attention_bias, read.parallel_residual)
        )
        assert ModelBuilder(read).skeleton().architecture.hidden == read.hidden


def to_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def index_naming(shard):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (to_pickle, "a pickle.*save_pretrained"),
        (cut_short, "cut short"),
        (index_naming("gone.safetensors"), "lacks gone.safetensors"),
        (index_naming("../other.safetensors"), "files beside it"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lacks layers.2"),
        (lambda folder: edit_config(folder, num_hidden_layers=1), "holds model.layers.1"),
        (lambda folder: edit_config(folder, attention_bias=False), "holds .*proj.bias"),
        (lambda folder: edit_config(folder, intermediate_size=8), r"shape \[88, 32\].*needs \[8, 32\]"),
        (lambda folder: edit_config(folder, num_key_value_heads=4), "does not fit"),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), "head that differs"),
        (lambda folder: edit_weights(folder, lambda all: {k: v.char() for k, v in all.items()}), "quantised"),
    ],
)
def test_a_damaged_folder_names_the_cause(tmp_path, damage, message):
    export(tiny("internlm"), tmp_path)
    damage(tmp_path)
    with pytest.raises(AccelError, match=message):
        from_pretrained(tmp_path)


def test_a_path_that_is_no_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="There is no folder"):
        from_pretrained(str(tmp_path / "absent"))


def test_sizes_are_known_without_the_weights(tmp_path):
    export(tiny("gpt2"), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert pretrained_builder(tmp_path).skeleton().architecture.layers == 2


def test_export_overwrites_nothing_and_leaves_nothing_when_it_fails(tmp_path):
    export(tiny("gpt2"), tmp_path / "first")
    with pytest.raises(ModelError, match="never overwritten"):
        export(tiny("neox"), tmp_path / "first")
    with pytest.raises(ModelError, match="soft prompt"):
        export(tiny("neox", soft_prompt=2), tmp_path / "second")
    with pytest.raises(ModelError, match="does not hold the whole"):
        export(tiny("neox").to("meta"), tmp_path / "second")
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    assert from_pretrained(tmp_path / "first").config.family == "gpt2"


def test_loading_and_exporting_do_not_import_transformers(tmp_path):
    export(tiny("gpt2"), tmp_path / "in")
    code = (
        "import sys, accel; accel.models.export(accel.models.from_pretrained(sys.argv[1]), sys.argv[2]);"
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "in", tmp_path / "out"], check=True)
    assert (tmp_path / "out/model.safetensors").read_bytes() == (
        tmp_path / "in/model.safetensors"
    ).read_bytes()
