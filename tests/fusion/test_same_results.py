"""A fused model against the same model as Transformers made it."""

import copy
import io
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import accel
from accel.errors import ModelError
from accel.fusion import fuse, head
from tests.fusion import zoo

transformers = pytest.importorskip("transformers")


def fused(model):
    return fuse(model, accel.get_accelerator("cpu"))


@cache
def shared_pair(name):
    plain, ours = zoo.build(name), zoo.build(name)
    return plain, ours, " ".join(fused(ours))


def pair(name="llama", edit=lambda model: model, **changes):
    plain, ours = (edit(zoo.build(name, **changes)) for _ in range(2))
    ours.load_state_dict(plain.state_dict())
    fused(ours)
    return plain, ours


def assert_same(plain, ours, batch, loss_of=lambda output: output.loss):
    results = []
    for model in (plain, ours):
        model.zero_grad()
        loss = loss_of(model(**batch))
        loss.backward()
        results.append({"loss": loss} | {name: one.grad for name, one in model.named_parameters()})
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5, equal_nan=True)


def flops(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    return sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))


@pytest.mark.parametrize("name", zoo.ZOO)
def test_loss_and_gradients_stay_and_the_plan_says_what_was_replaced(name):
    plain, ours, plan = shared_pair(name)
    said = {
        "a": "layers use accel's" in plan and "0 of" not in plan,
        "p": "Blocks skip" in plan,
        "h": "in chunks" in plan,
    }
    assert "".join(part for part, is_said in said.items() if is_said) == zoo.ZOO[name][3], plan
    right, left, full = zoo.batch(name), zoo.batch(name, left=True), zoo.batch(name, lengths=(14, 14))
    batches = [right, left, full, {key: full[key] for key in ("input_ids", "labels")}]
    if not name.endswith("-rows"):
        # No target at a padded position, with padding on the left, and inside a single row.
        unlabelled = left["labels"].masked_fill(left["attention_mask"].roll(1, 1) == 0, -100)
        holed = {key: value[:1].clone() for key, value in full.items()}
        holed["attention_mask"][0, 4:6], holed["labels"][0, 4:7] = 0, -100
        batches += [left | {"labels": unlabelled}, holed, right | {"labels": right["input_ids"]}]
    for batch in batches:
        assert_same(plain, ours, batch)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(**right).loss, plain.eval()(**right).loss)
    ours.train(), plain.train()


@pytest.mark.parametrize("name", ["llama", "gemma2-caps", "bert", "bert-rows"])
def test_padding_costs_no_matmul(name):
    plain, ours, _ = shared_pair(name)
    batch = zoo.batch(name, lengths=(14, 2, 2, 2))
    with torch.no_grad():
        assert flops(ours, batch) < 0.55 * flops(plain, batch)


@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2-caps", "gpt2"])
def test_arguments_mean_what_they_did(name):
    plain, ours, _ = shared_pair(name)
    batch, full = zoo.batch(), zoo.batch(lengths=(14, 14))
    restarting = torch.stack([torch.arange(14) % 6, torch.arange(14) % 9])
    packed = {"input_ids": full["input_ids"], "labels": full["labels"], "position_ids": restarting}
    embedded = {"inputs_embeds": torch.randn(4, 14, 32), "input_ids": None}
    for call in (
        batch | {"num_items_in_batch": torch.tensor(77)},
        batch | {"shift_labels": batch["labels"].masked_fill(batch["input_ids"] % 2 == 0, -100)},
        batch | {"position_ids": torch.arange(14)[None] * 2 + 3},
        batch | {"labels": torch.full_like(batch["labels"], -100)},
        batch | {"attention_mask": batch["attention_mask"].bool()},
        batch | {"attention_mask": torch.ones(4, 1, 14, 14, dtype=torch.bool)},
        batch | {"labels": batch["labels"].clamp(min=7), "ignore_index": 7},
        batch | embedded,
        # Transformers keeps documents apart only without a cache and without a mask.
        packed | {"use_cache": False},
        packed,
        packed | {"use_cache": False, "attention_mask": full["attention_mask"]},
    ):
        assert_same(plain, ours, call)


def test_outputs_that_a_caller_asks_for_are_whole():
    plain, ours = pair()
    batch = zoo.batch()
    for options in ({"output_hidden_states": True}, {"labels": None}, {"return_dict": False}):
        theirs, mine = (model(**batch | options, use_cache=False) for model in (plain, ours))
        torch.testing.assert_close(mine[:], theirs[:], rtol=1e-4, atol=1e-5)
    plain.config.output_hidden_states = ours.config.output_hidden_states = True
    torch.testing.assert_close(
        ours(**batch).hidden_states, plain(**batch).hidden_states, rtol=1e-4, atol=1e-5
    )


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, outer):
        (x,) = ctx.saved_tensors
        return 2 * outer * x / x.numel()


@pytest.mark.parametrize("name", ["llama", "gemma2-caps", "bert-tokens"])
@pytest.mark.parametrize("extra", [lambda logits: logits.float().logsumexp(-1).mean(), Square.apply])
def test_logits_that_are_read_are_the_models_own_at_every_position(name, extra, caplog):
    plain, ours = pair(name)
    for _ in range(2):
        assert_same(plain, ours, zoo.batch(), lambda output: output.loss + extra(output.logits))
    assert caplog.text.count("were read") == 1


def test_reading_logits_in_evaluation_does_not_slow_training():
    _, ours = pair()
    batch = zoo.batch()
    before = flops(ours, batch)
    with torch.no_grad():
        assert ours(**batch).logits.argmax(-1).shape == (4, 14)
    assert flops(ours, batch) == before


def test_logits_first_read_after_the_update_are_refused():
    plain, ours = pair()
    first, second = ours(**zoo.batch()), ours(**zoo.batch())
    (first.loss + second.loss).backward()
    torch.testing.assert_close(first.logits + 0, plain(**zoo.batch()).logits, rtol=1e-4, atol=1e-5)
    torch.optim.SGD(ours.parameters(), 0.1).step()
    with pytest.raises(ModelError, match="Read them before the step"):
        second.logits.argmax(-1)


def test_capped_logits_in_several_chunks(monkeypatch):
    monkeypatch.setattr(head, "HOST_CHUNK", 4 * zoo.VOCABULARY)
    assert_same(*shared_pair("gemma2-caps")[:2], zoo.batch())


def test_a_loss_of_the_users_own_is_obeyed():
    def smoothed(logits, labels, **_):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)

    def with_loss(model):
        model.loss_function = smoothed
        return model

    assert_same(*pair(edit=with_loss), zoo.batch())
    assert_same(*map(with_loss, pair()), zoo.batch())


def test_a_hook_that_mixes_tokens_keeps_the_padding():
    def with_hook(model):
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: out + out.mean(1, True))
        return model

    assert_same(*pair(edit=with_hook), zoo.batch())


def test_layers_that_only_resemble_a_kernel_are_left():
    class ClampedNorm(type(zoo.build("llama").model.norm)):
        def forward(self, x):
            return super().forward(x.clamp(-500, 500))

    class ClampedMlp(type(zoo.build("llama").model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1e6))

    model = zoo.build("llama")
    model.model.norm.__class__, model.model.layers[0].mlp.__class__ = ClampedNorm, ClampedMlp
    fused(model)
    assert (type(model.model.norm), type(model.model.layers[0].mlp)) == (ClampedNorm, ClampedMlp)


@pytest.mark.parametrize("name", ["llama", "mistral-window"])
def test_generation_with_a_cache(name):
    plain, ours = (model.eval() for model in pair(name))
    prompt = {key: value for key, value in zoo.batch(left=True).items() if key != "labels"}
    assert torch.equal(
        *(model.generate(**prompt, max_new_tokens=6, do_sample=False) for model in (plain, ours))
    )
    # A script's own loop gets the cache from a call that is fused.
    ids = prompt["input_ids"][:1]
    steps = [model(ids[:, 9:10], cache=model(ids[:, :9]).cache).logits for model in (plain, ours)]
    torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-5)


def test_copies_and_saved_models(tmp_path):
    plain, ours = pair()
    ours.save_pretrained(tmp_path)
    file = io.BytesIO()
    torch.save(ours, file)
    file.seek(0)
    copies = [copy.deepcopy(ours), torch.load(file, weights_only=False)]
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    for model in (*copies, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()):
        assert_same(plain, model, zoo.batch())
    assert flops(copies[0], zoo.batch()) == flops(copies[1], zoo.batch()) == flops(ours, zoo.batch())


def test_other_models_and_the_random_stream_are_left_alone():
    ours = zoo.build("llama")
    other = type(ours)(ours.config)
    classes, state = [type(module) for module in other.modules()], torch.get_rng_state()
    assert fused(ours) == fused(ours)
    assert torch.equal(state, torch.get_rng_state())
    assert [type(module) for module in other.modules()] == classes
    assert type(other(**zoo.batch()).logits) is torch.Tensor
    assert not any("forward" in vars(module) for module in ours.modules())


def test_a_skeleton_of_billions_is_fused_without_weights():
    config = transformers.LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    plan = " ".join(fused(model))
    assert all(part in plan for part in ("2 of 2 attention", "Blocks skip", "in chunks"))


@pytest.mark.parametrize("kind", ["lora", "whole head", "adapted head", "prompt"])
def test_under_peft(kind):
    peft = pytest.importorskip("peft")
    lora = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "target_modules": ["q_proj", "up_proj"]}
    config = {
        "lora": peft.LoraConfig(**lora),
        "whole head": peft.LoraConfig(**lora, modules_to_save=["lm_head"]),
        "adapted head": peft.LoraConfig(**lora | {"target_modules": ["v_proj", "lm_head"]}),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[kind]
    plain, ours = pair(edit=lambda model: peft.get_peft_model(model, config))
    assert_same(plain, ours, zoo.batch())
    assert_same(plain, ours, zoo.batch(lengths=(14, 14)))
    if kind != "prompt":
        assert flops(ours, zoo.batch()) < 0.8 * flops(plain, zoo.batch())
        with plain.disable_adapter(), ours.disable_adapter():
            torch.testing.assert_close(ours(**zoo.batch()).loss, plain(**zoo.batch()).loss)


def test_models_that_are_not_transformers_text_models():
    assert "replaced nothing" in fused(nn.Linear(2, 2))[0]
    assert fused(nn.ModuleDict({"text": zoo.build("llama")}))[0].startswith("In text: 2 of 2")
    config = transformers.ViTConfig(**zoo.SIZES, image_size=8, patch_size=4)
    plain = transformers.ViTForImageClassification(config)
    ours = copy.deepcopy(plain)
    assert "left to the model" in fused(ours)[0]
    assert_same(plain, ours, {"pixel_values": torch.randn(9, 3, 8, 8), "labels": torch.arange(9) % 2})


def test_logits_that_are_read_later_are_those_of_the_calls_own_mode_and_adapters():
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5)
    plain = peft.get_peft_model(zoo.build("llama"), adapters).eval()
    ours = accel.prepare(copy.deepcopy(plain), fuse=True, precision="fp32", backend="cpu").model.eval()

    def kept(model):
        with torch.no_grad():
            evaluated = model(**zoo.batch()).logits
            with model.disable_adapter():
                base = model(**zoo.batch()).logits
        model.train()
        return evaluated + 0, base + 0

    torch.testing.assert_close(kept(ours), kept(plain), rtol=1e-4, atol=1e-5)
    assert all(module.training for module in ours.modules())


@pytest.mark.parametrize("change", ["step", "load"])
def test_logits_of_an_evaluation_are_refused_once_the_weights_have_changed(tmp_path, change):
    engine = accel.prepare(zoo.build("llama"), fuse=True, backend="cpu")
    engine.save(tmp_path / "saved")
    with torch.no_grad():
        logits = engine.model(**zoo.batch()).logits
    if change == "step":
        engine.train_step(zoo.batch(), lambda model, batch: model(**batch).loss)
    else:
        engine.load(tmp_path / "saved")
    with pytest.raises(ModelError, match="Read them before the step"):
        logits.argmax(-1)
