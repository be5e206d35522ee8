"""`accel.prepare(fuse=True)` against a plain loop over the unfused model."""

import pytest
import torch

import accel
from tests.engines.launching import on_each_rank
from tests.fusion import zoo

pytest.importorskip("transformers")

# With two ranks, one skips padding while the other has none, and then no label at all.
LENGTHS = [(14, 9, 2, 12), (14, 14, 5, 8), (7, 11, 1, 1)]
RECOMPUTED = {"checkpoint_activations": True}
LAYOUTS = {
    "ddp": {"engine": "ddp"},
    "fsdp": {"engine": "fsdp", **RECOMPUTED},
    **{f"zero{stage}": {"engine": "deepspeed", "zero": stage} for stage in range(3)},
    "zero3": {"engine": "deepspeed", "zero": 3, **RECOMPUTED},
    "tensor": {"tensor_parallel": 2},
    "pipeline": {"pipeline": 2, "micro_batch": 2},
}


def batches():
    return [zoo.batch(lengths=lengths, seed=seed) for seed, lengths in enumerate(LENGTHS)]


def build(name):
    if name != "lora":
        return zoo.build(name)
    import peft

    return peft.get_peft_model(
        zoo.build("llama"), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


def plain_curve(name):
    model = build(name)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for batch in batches():
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        output = model.eval()(**batches()[0])
    return [*losses, output.loss.item(), output.logits.square().mean().item()]


def fused_curve(name, **settings):
    model = build(name)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    engine = accel.prepare(model, optimizer=optimizer, fuse=True, **{"precision": "fp32"} | settings)
    assert "in chunks" in str(engine.plan)

    def count(batch):
        return int((batch["labels"][:, int(name != "bert") :] != -100).sum())

    def whole_output(model, batch):
        return model(**batch)

    def from_logits(model, batch):
        return model(**batch).logits.float().square().mean()

    losses = [float(engine.train_step(engine.shard(batch), whole_output, count)) for batch in batches()]
    first = engine.shard(batches()[0])
    return [
        *losses,
        engine.eval_step(first, whole_output, count)[0]["loss"],
        engine.eval_step(first, from_logits)[0]["loss"],
    ]


def names_for(layout):
    return ["llama", "gemma2-caps", "lora", *(["bert"] if layout not in ("tensor", "pipeline") else [])]


def curves(layout):
    return [fused_curve(name, **LAYOUTS[layout]) for name in names_for(layout)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks(layout):
    pytest.importorskip("deepspeed")
    pytest.importorskip("peft")
    expected = [plain_curve(name) for name in names_for(layout)]
    torch.testing.assert_close(
        on_each_rank(curves, 2, [(one,) for one in LAYOUTS], (layout,)), [expected] * 2, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("name", ["llama", "gemma2-caps", "bert"])
@pytest.mark.parametrize("settings", [{}, RECOMPUTED | {"tile_linear": 2}, {"precision": "bf16"}], ids=str)
def test_one_device(name, settings, accelerator):
    if "precision" in settings and not accelerator.is_bf16_supported():
        pytest.skip("needs bf16")
    tolerance = 5e-2 if "precision" in settings else 1e-4
    torch.testing.assert_close(fused_curve(name, **settings), plain_curve(name), rtol=tolerance, atol=0)


def test_compiled(monkeypatch):
    # Tracing is what meets the fused code. Generating machine code from the graphs would take a minute.
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call: real(call, backend="aot_eager"))
    curve = fused_curve("llama", backend="cpu", compile=True, **RECOMPUTED)
    torch.testing.assert_close(curve, plain_curve("llama"), rtol=1e-4, atol=0)


def test_recomputation_repeats_the_dropout():
    def gradients(**settings):
        model = zoo.build("bert", attention_probs_dropout_prob=0.3, hidden_dropout_prob=0.3)
        engine = accel.prepare(model, fuse=True, backend="cpu", precision="fp32", **settings)
        engine.backward(model(**zoo.batch()).loss)
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(**RECOMPUTED), gradients())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_scripts_own_loop_does_not_set_off_the_logits(precision, caplog):
    model = zoo.build("llama")
    engine = accel.prepare(model, fuse=True, backend="cpu", precision=precision)
    output = model(**zoo.batch())
    engine.backward(output.loss)
    engine.step()
    assert (output.logits.shape, output.logits.dtype) == ((4, 14, zoo.VOCABULARY), torch.float32)
    assert "were read" not in caplog.text
    with pytest.raises(accel.AccelError, match="after an optimizer's step"):
        output.logits.sum()


@pytest.mark.parametrize(
    ("settings", "calls"), [({"fuse": True}, 1), ({"fuse": True, "kernels": False}, 0), ({}, 0)], ids=str
)
def test_only_fusing_changes_the_allocator_and_the_plan_says_so(monkeypatch, settings, calls):
    tuned = []
    monkeypatch.setattr(accel.get_accelerator("cpu"), "tune_process", lambda: tuned.append(True))
    engine = accel.prepare(build("llama"), backend="cpu", **settings)
    assert len(tuned) == sum("allocator" in change for change in engine.plan.changes) == calls
