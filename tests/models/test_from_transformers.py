"""Transformers' own classes, read by part, against Transformers' `from_pretrained`."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import conversion_mapping, core_model_loading

import accel
from accel.checkpoint.region import Region
from accel.errors import AccelError, ModelError
from accel.models import export, from_transformers, generate
from accel.models.builder import pretrained_builder
from accel.models.huggingface.tensors import StoredTensor
from accel.parallel.spec import Builder
from tests.models.folders import MODELS, edit_config, edit_weights, saved, theirs
from tests.models.tiny import FAMILIES, assert_same, padded, tiny

pytestmark = pytest.mark.filterwarnings("error:.*(freshly initialised|does not use)")


@pytest.fixture
def read(monkeypatch):
    """The number of values that each read took from a file."""
    counts, copy_to = [], StoredTensor.copy_to

    def counting(self, out, *where):
        counts.append(out.numel())
        copy_to(self, out, *where)

    monkeypatch.setattr(StoredTensor, "copy_to", counting)
    return counts


def everything(model):
    return {**dict(model.named_buffers()), **model.state_dict()}


def assert_equal(model, reference):
    assert type(model) is type(reference)
    torch.testing.assert_close(everything(model), everything(reference), rtol=0, atol=0)
    assert [name for name, _ in model.named_parameters()] == [n for n, _ in reference.named_parameters()]


def assert_parts_are_read_alone(builder, weights, read):
    for name, whole in weights.items():
        size, rows = whole.numel(), len(whole)
        regions = [Region(0, size // 2), Region(size // 3 + 1, size - 1), Region(size, size)]
        if whole.dim() > 1:
            band = (1, whole.shape[1] // 2)
            regions.append(Region(3, whole[:, 1 : band[1]].numel() // 2, band))
        for region in regions:
            read.clear()
            assert torch.equal(builder.part(name, region), region.cut(whole)), name
            # A region may begin and end inside a row.
            assert sum(read) <= region.stop - region.start + 2 * size // rows, name


@pytest.mark.parametrize("name", MODELS)
def test_every_part_is_from_pretraineds_and_only_that_part_is_read(tmp_path, read, name):
    reference = saved(name, tmp_path, torch.bfloat16, shard="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    builder = from_transformers(tmp_path)
    assert isinstance(builder, Builder)
    skeleton = builder.skeleton()
    assert all(one.is_meta for one in skeleton.parameters())
    assert not any(one.is_meta for one in skeleton.buffers())
    assert_parts_are_read_alone(builder, dict(reference.named_parameters()), read)
    model = builder().eval()
    assert_equal(model, reference)
    assert torch.equal(model(padded()[0]).logits, reference(padded()[0]).logits)
    if (maps := Path("/proc/self/maps")).exists():
        del reference
        files = [line for line in maps.read_text().splitlines() if str(tmp_path) in line]
        assert not files


@pytest.mark.parametrize("family", FAMILIES)
def test_our_own_families_read_only_the_part_too(tmp_path, read, family):
    model = tiny(family)
    export(model, tmp_path)
    assert_parts_are_read_alone(pretrained_builder(tmp_path), dict(model.named_parameters()), read)


@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_tensors_of_save_pretrained_and_generates_its_text(tmp_path, name):
    reference = saved(name, tmp_path / "in")
    builder = from_transformers(tmp_path / "in")
    export(builder, tmp_path / "out")
    written, expected = (load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "in"))
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    assert_equal(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), reference)

    model, prompts, options = builder(), [[5, 9, 200, 31], [7]], {"max_tokens": 4, "stop_at_eos": False}
    texts = [
        reference.generate(torch.tensor([one]), max_new_tokens=4, eos_token_id=None)[0, -4:].tolist()
        for one in prompts
    ]
    widths = []
    model.get_input_embeddings().register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    assert generate(model, prompts, temperature=0, **options) == texts
    assert widths == [4] + [1] * 7
    assert generate(model, prompts, temperature=0, cache=False, **options) == texts


def test_a_conversion_that_needs_whole_tensors_is_made_as_transformers_makes_it(tmp_path, monkeypatch):
    plain = saved("llama3", tmp_path)
    interleave = core_model_loading.WeightConverter(
        "up_proj.weight", "up_proj.weight", [core_model_loading.Interleave(dim=0)]
    )
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [interleave])
    reference, name = type(plain).from_pretrained(tmp_path), "model.layers.1.mlp.up_proj.weight"
    assert not torch.equal(reference.get_parameter(name), plain.get_parameter(name))
    builder, region = from_transformers(tmp_path), Region(5, 300, (8, 24))
    assert_equal(builder(), reference)
    assert torch.equal(builder.part(name, region), region.cut(reference.get_parameter(name)))


@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_weight_may_be_stored_under_either_name(tmp_path, kept):
    reference = saved("qwen3", tmp_path)

    def store(weights):
        table = weights.pop("model.embed_tokens.weight")
        return weights | {f"{name}.weight": table.clone() for name in kept}

    edit_weights(tmp_path, store)
    assert_equal(from_transformers(tmp_path)(), reference)


def test_the_base_models_prefix_is_added_or_dropped(tmp_path):
    reference = saved("qwen3", tmp_path / "whole")
    reference.model.save_pretrained(tmp_path / "base")
    assert_equal(from_transformers(tmp_path / "base", transformers.AutoModelForCausalLM)(), reference)
    assert_equal(from_transformers(tmp_path / "whole", transformers.Qwen3Model)(), reference.model)


def test_a_new_head_follows_from_the_seed_and_is_said_so(tmp_path):
    reference, state = saved("llama3", tmp_path, initializer_range=0.5), torch.get_rng_state()
    builder = from_transformers(
        tmp_path, transformers.AutoModelForSequenceClassification, config={"num_labels": 40}
    )
    with pytest.warns(UserWarning) as caught:
        model, again, other = (builder.with_seed(seed)() for seed in (1, 1, 2))
    said = " ".join(str(one.message) for one in caught)
    assert "does not use lm_head.weight" in said and "has no score, so" in said
    assert_equal(model.model, reference.model)
    assert model.score.weight.shape == (40, 32) and model.score.weight.std().item() == pytest.approx(0.5, 0.1)
    assert torch.equal(model.score.weight, again.score.weight)
    assert not torch.equal(model.score.weight, other.score.weight)
    assert torch.equal(torch.get_rng_state(), state)


def without(key):
    return lambda folder: edit_weights(folder, lambda all: {k: v for k, v in all.items() if key not in k})


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "a pickle"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https://git-lfs"), "cut short"),
        (lambda folder: edit_weights(folder, lambda all: {k: v.char() for k, v in all.items()}), "quantised"),
        (without("lm_head"), "lacks lm_head.weight"),
        (without("layers.1.block_sparse_moe.experts.3.w1"), "do not make .*gate_up_proj"),
        (without("layers.1.block_sparse_moe.experts.3."), r"has shape \[10, 16, 32\]"),
        (config(num_hidden_layers=3), "lacks model.layers.2"),
        (config(num_hidden_layers=1), "holds model.layers.1"),
        (config(num_hidden_layers=10**7), "past the limit"),
        (config(vocab_size=8), r"shape \[264, 32\].*needs \[8, 32\]"),
        (config(tie_word_embeddings=True), "head that differs"),
        (config(hidden_size="wide"), "cannot build a model"),
        (config(quantization_config={"quant_method": "gptq"}), "quantised"),
        (config(model_type="unheard-of"), "no model_type 'unheard-of'"),
        (config(architectures=["pipeline"]), "names no class"),
        (config(architectures=["BertModel"]), "cannot build a model"),
    ],
)
def test_a_damaged_folder_names_the_cause(tmp_path, damage, message):
    theirs("mixtral").save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(AccelError, match=message):
        from_transformers(tmp_path)()


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    reference, mark = saved("qwen3", tmp_path), tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path, auto_map=auto_map, attn_implementation="someone/kernel")
    with pytest.warns(UserWarning, match="code of its own, which is not run"):
        model = from_transformers(tmp_path)()
    assert_equal(model, reference)
    assert model.config._attn_implementation == "sdpa"
    for changes in ({"architectures": ["Model"]}, {"model_type": "own"}):
        edit_config(tmp_path, **changes)
        with pytest.raises(ModelError, match=r"its own code .* never runs"):
            from_transformers(tmp_path, transformers.AutoModelForCausalLM)
    assert not mark.exists()


def test_a_misspelt_option_gets_the_nearest(tmp_path):
    theirs("qwen3").config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="Did you mean 'attention_dropout'"):
        from_transformers(tmp_path, transformers.Qwen3ForCausalLM, config={"attention_droput": 0.1})


def test_the_sizes_are_known_without_the_weights(tmp_path):
    reference = saved("glm4_moe", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    builder = from_transformers(tmp_path, seq_len=24).without_weights()
    sizes = builder.spec_of(builder.skeleton()).architecture
    assert (sizes.layers, sizes.kv_heads, sizes.mlp, sizes.seq_len, sizes.gated_mlp) == (2, 2, 16, 24, True)
    total = 2 * sizes.block_parameters + sizes.embedding_parameters + sizes.head_parameters
    assert total == reference.num_parameters()


def test_an_engine_trains_it_as_torch_does_and_its_checkpoint_exports(tmp_path):
    reference = saved("qwen3", tmp_path / "in").train()
    builder, ids = from_transformers(tmp_path / "in"), padded()[0]
    engine = accel.prepare(
        builder, backend="cpu", optimizer=lambda given: torch.optim.SGD(given, 0.1), clip=0
    )
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for _ in range(2):
        engine.train_step(ids, lambda model, rows: model(rows, labels=rows).loss)
        optimizer.zero_grad()
        reference(ids, labels=ids).loss.backward()
        optimizer.step()
    engine.save(tmp_path / "checkpoint")
    export(builder, tmp_path / "out", checkpoint=tmp_path / "checkpoint", shard_bytes=30_000)
    assert_same(type(reference).from_pretrained(tmp_path / "out").state_dict(), reference.state_dict())
