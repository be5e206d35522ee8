import csv
import json
import math

import pytest
import torch

import accel
from accel.errors import ModelError
from accel.models import build_model, build_transformer_model, export, model_config
from accel.models.builder import ModelBuilder, model_builder
from accel.models.config import ModelConfig, make_config
from accel.models.presets import PRESETS
from accel.plan.settings import Settings
from tests.models.tiny import FAMILIES, FAMILY_TASKS, VOCAB, sizes, tiny


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_presets_are_the_published_table(shared_data):
    rows = list(csv.DictReader((shared_data / "presets.csv").read_text().splitlines()))
    assert len(rows) == 29
    for row in rows:
        assert model_config(row["name"]) == tuple(
            int(row[key]) for key in ("hidden", "seq_len", "layers", "heads")
        )


def test_preset_names_ignore_case_and_an_unknown_one_gets_the_nearest():
    assert accel.models.model_config(" gpt2_1b ") == (2048, 1024, 20, 16)
    with pytest.raises(ModelError, match="Did you mean 'Bertlarge'"):
        model_config("bert_larg")


@pytest.mark.parametrize(
    ("family", "preset"),
    [("gpt2", name) for name in PRESETS] + [("bert", name) for name in ("Bert", "Bertlarge", "GPT_454B")],
)
def test_every_preset_builds_on_meta_with_its_exact_count(family, preset):
    hidden, seq_len, layers, _ = model_config(preset)
    with torch.device("meta"):
        model = build_model(family, preset)
    ends = {"gpt2": (50257 + seq_len + 2) * hidden, "bert": (30522 + seq_len + 7 + hidden) * hidden + 30522}
    assert all(parameter.is_meta for parameter in model.parameters())
    assert count(model) == layers * (12 * hidden**2 + 13 * hidden) + ends[family]


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("InternLM_7B", {"intermediate_size": 11008, "attention_bias": True}),
        ("InternLM_20B", {"intermediate_size": 13824}),
    ],
)
def test_internlm_presets_count_what_transformers_counts(preset, options):
    import transformers

    hidden, _, layers, heads = model_config(preset)
    config = transformers.LlamaConfig(
        vocab_size=103168, hidden_size=hidden, num_hidden_layers=layers, num_attention_heads=heads, **options
    )
    with torch.device("meta"):
        assert count(build_model("internlm", preset)) == count(transformers.LlamaForCausalLM(config))


def test_only_rank_0_reports_the_build(capsys, monkeypatch):
    builder, seq_len = build_transformer_model("GPT", "bert", layers=1, hidden=24, vocab_size=10)
    model = builder()
    config, before, after = capsys.readouterr().out.splitlines()
    assert seq_len == 512
    assert "1 layers, hidden 24, 12 heads" in config and f"{count(model):,} parameters" in config
    assert before.startswith("before") and after.startswith("after") and "in use" in after

    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    build_transformer_model("bert", "bert", layers=1, hidden=24, vocab_size=10)[0]()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("family", "task"), FAMILY_TASKS)
def test_single_weights_the_skeleton_and_the_architecture_agree_with_the_model(family, task):
    builder = ModelBuilder(make_config(family, **sizes(family, task=task)))
    model, skeleton = builder(), builder.skeleton()
    assert list(model.state_dict()) == list(skeleton.state_dict())
    assert not list(skeleton.buffers())
    for name, value in model.state_dict().items():
        assert torch.equal(builder.weight(name), value), name
    shape = model.architecture
    assert shape.tied == (hasattr(model, "head") and model.head.weight is model.embedding.tokens.weight)
    heads = {p for name, p in model.named_parameters() if not name.startswith(("embedding", "blocks"))}
    assert (shape.block_parameters, shape.head_parameters) == (
        count(model.blocks[1]),
        sum(p.numel() for p in heads),
    )
    assert ModelConfig.from_json(json.loads(json.dumps(builder.config.to_json()))) == builder.config


def test_a_weight_depends_on_the_seed_and_its_name_alone():
    name, state = "blocks.1.mlp.up.weight", torch.get_rng_state()
    builder = ModelBuilder(make_config("gpt2", **sizes("gpt2")))
    deeper = ModelBuilder(make_config("gpt2", **sizes("gpt2", layers=3, seed=7)))
    assert torch.equal(builder.with_seed(7).weight(name), deeper.with_seed(8)().get_parameter(name))
    assert not torch.equal(builder.with_seed(8).weight(name), deeper.weight(name))
    assert not torch.equal(deeper.weight("blocks.0.mlp.up.weight"), deeper.weight(name))
    assert torch.equal(torch.get_rng_state(), state)


def test_gpt2_starts_as_the_paper_says():
    for name, value in build_model("gpt2", vocab_size=200, layers=8, hidden=64).state_dict().items():
        if value.dim() == 1:
            assert (value == name.endswith("norm.weight")).all(), name
        else:
            expected = 0.02 / math.sqrt(16) if name.endswith(("out.weight", "down.weight")) else 0.02
            assert value.std().item() == pytest.approx(expected, rel=0.05), name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_soft_prompt_is_all_that_trains(family):
    model = build_model(family, **sizes(family, soft_prompt=10))
    (prompt,) = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert prompt.shape == (10, 32) and -0.5 <= prompt.min() < -0.45 and 0.45 < prompt.max() <= 0.5
    assert build_model(
        family, **sizes(family, soft_prompt=1, task="classify")
    ).classifier.weight.requires_grad


def test_a_soft_prompt_from_text_acts_as_that_text(tmp_path):
    base = tiny("neox")
    export(base, tmp_path / "base")
    settings = Settings(from_=str(tmp_path / "base"), soft_prompt=5, soft_prompt_init="abc")
    model = model_builder(settings, vocab_size=VOCAB, encode=lambda text: [ord(c) - 90 for c in text])()
    expected = base(torch.tensor([[7, 8, 9, 7, 8, 20, 21]]))[:, 5:]
    torch.testing.assert_close(model(torch.tensor([[20, 21]])), expected)


def test_a_text_longer_than_the_soft_prompt_is_cut_with_a_warning():
    settings = Settings(soft_prompt=2, soft_prompt_init="abc")
    with pytest.warns(UserWarning, match="--soft-prompt 3"):
        assert model_builder(settings, vocab_size=256, encode=str.encode).config.soft_prompt_ids == (97, 98)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": "gpt3"}, "Unknown model"),
        ({"model": "bert", "task": "lm"}, "bert has no task 'lm'.*--model gpt2"),
        ({"hidden": 130}, "--hidden 132"),
        ({"kv_heads": 2}, "--model internlm"),
        ({"model": "internlm", "kv_heads": 3}, "does not divide"),
        ({"model": "neox", "hidden": 8}, "Rotary.*--hidden 32"),
        ({"model": "internlm", "hidden": 12}, "Rotary.*--hidden 32"),
        ({"preset": "internlm-7b"}, "--model internlm"),
        ({"layers": 10**6}, "limit of 4096"),
        ({"heads": 0}, "heads is a whole number"),
        ({"dropout": 1.0}, "probability"),
        ({"soft_prompt_init": "a"}, "Add --soft-prompt"),
        ({"soft_prompt": 2, "soft_prompt_init": ""}, "gives no tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(given, message):
    with pytest.raises(ModelError, match=message):
        model_builder(Settings(**given), vocab_size=256, encode=str.encode)


@pytest.mark.parametrize(
    ("given", "vocab_size", "message"),
    [
        ({"layers": 3}, VOCAB, "Drop --layers"),
        ({"model": "bert"}, VOCAB, "Drop --model"),
        ({"preset": "Bert"}, VOCAB, "Drop --preset"),
        ({"seq_len": 17}, VOCAB, "--seq-len 16"),
        ({}, VOCAB + 1, "Drop --tokenizer"),
    ],
)
def test_settings_that_contradict_a_pretrained_model_are_refused(tmp_path, given, vocab_size, message):
    export(tiny("neox"), tmp_path)
    with pytest.raises(ModelError, match=message):
        model_builder(Settings(from_=str(tmp_path), **given), vocab_size=vocab_size)


def test_a_misspelt_option_gets_the_nearest():
    with pytest.raises(ModelError, match="Did you mean 'layers'"):
        build_model("gpt2", layer=2)
