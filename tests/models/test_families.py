import pytest
import torch
import torch.nn.functional as F

from accel.errors import ModelError
from accel.models import build_model
from accel.models.context import Context
from tests.models.tiny import (
    DECODERS,
    FAMILIES,
    FAMILY_TASKS,
    assert_same,
    batch_for,
    gradients,
    moved,
    padded,
    sizes,
    tiny,
)


def loss_from_logits(model, batch):
    """The task's loss from whole, unpacked logits, with torch's own loss functions."""
    task, labels = model.config.task, batch["labels"]
    inputs = (batch["input_ids"], batch["attention_mask"], batch.get("token_type_ids"))
    logits = model(*inputs)
    if task == "regress":
        return F.mse_loss(logits[:, 0], labels)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten())
    if "next_sentence" in batch:
        loss = loss + F.cross_entropy(model(*inputs, head="next_sentence"), batch["next_sentence"])
    if task == "multitask":
        two, present = model(*inputs, head="classify"), batch["class_labels"] >= 0
        truth = batch["class_labels"][present].float()
        loss = loss + F.binary_cross_entropy_with_logits((two[:, 1] - two[:, 0])[present], truth)
        present = ~batch["scores"].isnan()
        loss = loss + F.mse_loss(model(*inputs, head="regress")[present, 0], batch["scores"][present])
    return loss


@pytest.mark.parametrize("soft_prompt", [0, 3])
@pytest.mark.parametrize(("family", "task"), FAMILY_TASKS)
def test_loss_and_gradients_equal_those_from_whole_logits(accelerator, family, task, soft_prompt):
    model, batch = tiny(family, task=task, soft_prompt=soft_prompt), batch_for(task)
    expected = loss_from_logits(model, batch)
    expected_gradients = gradients(model, expected)
    model.zero_grad()
    model.to(accelerator.device)
    loss = model(**moved(batch, accelerator.device))["loss"]
    assert_same(loss.cpu(), expected)
    assert_same(gradients(model, loss), expected_gradients)


@pytest.mark.parametrize(("family", "task"), FAMILY_TASKS)
def test_every_family_and_task_lowers_its_loss(accelerator, family, task):
    model = build_model(family, **sizes(family, task=task, layers=1)).to(accelerator.device)
    batch, losses = moved(batch_for(task), accelerator.device), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_skips_padding_and_unlabelled_positions(family):
    model = tiny(family)
    batch, seen = batch_for(model.config.task), {}
    model.blocks[1].register_forward_pre_hook(lambda _, args: seen.update(block=args[0].shape))
    model.head.register_forward_pre_hook(lambda _, args: seen.update(head=args[0].shape))
    model(**batch)
    assert seen == {"block": (20, 32), "head": (6 if family == "bert" else 20, 32)}


def test_a_label_on_padding_counts_on_every_backend(accelerator):
    model, batch = tiny("gpt2"), batch_for("lm")
    batch["labels"][1, 10] = 5
    expected = loss_from_logits(model, batch)
    assert_same(model.to(accelerator.device)(**moved(batch, accelerator.device))["loss"].cpu(), expected)


def test_weights_make_a_split_batch_equal_the_whole():
    model, batch = tiny("bert", task="multitask").eval(), batch_for("multitask")
    whole = model(**batch)
    batch["weights"] = (4 / torch.tensor([6.0, 3, 2, 1])).expand(4, -1)
    parts = [model(**{name: tensor[rows] for name, tensor in batch.items()}) for rows in ([0], [1, 2, 3])]
    assert set(whole) == {"loss", "mlm_loss", "next_sentence_accuracy", "accuracy", "mae"}
    assert_same({name: (parts[0][name] + 3 * parts[1][name]) / 4 for name in whole}, whole)


def test_rows_without_any_label_still_reach_every_parameter(accelerator):
    model = tiny("bert", task="multitask").to(accelerator.device)
    ids, keep = padded(lengths=(4, 0))
    batch = {"input_ids": ids, "attention_mask": keep, "labels": torch.full_like(ids, -100)}
    loss = model(**moved(batch, accelerator.device))["loss"]
    assert loss.item() == 0
    assert not any(gradient.any() for gradient in gradients(model, loss).values())


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_metrics_in_eval_mode(family):
    batch, model = batch_for("classify"), tiny(family, task="classify")
    assert set(model(**batch)) == {"loss"}
    right = model.eval()(batch["input_ids"], batch["attention_mask"]).argmax(-1)
    right[0] = 1 - right[0]
    assert model(**batch | {"labels": right})["accuracy"] == 0.75

    model = tiny(family, task="regress").eval()
    scores = model(batch["input_ids"], batch["attention_mask"])[:, 0] + torch.tensor([1, -3, 0, 0])
    assert_same(model(**batch | {"labels": scores}), {"loss": torch.tensor(2.5), "mae": torch.tensor(1.0)})


@pytest.mark.parametrize("family", DECODERS)
def test_a_classifier_reads_the_last_real_token_however_the_row_is_padded(family):
    model = tiny(family, task="classify", labels=3, eos_id=2)
    alone = model(torch.tensor([[7, 8, 9]]))
    assert alone.shape == (1, 3)
    assert_same(model(torch.tensor([[7, 8, 9, 2, 2]])), alone)
    assert_same(model(torch.tensor([[7, 8, 9, 4, 4]]), torch.tensor([[1, 1, 1, 0, 0]])), alone)
    assert_same(model(torch.tensor([[4, 4, 7, 8, 9]]), torch.tensor([[0, 0, 1, 1, 1]])), alone)


@pytest.mark.parametrize("family", FAMILIES)
def test_half_the_rows_of_each_column_layer_are_half_a_block(family):
    """What tensor parallelism relies on: the two halves' outputs add up to the whole's."""
    model, (ids, keep) = tiny(family), padded()
    context, hidden = Context(model.config, ids, keep, causal=True), torch.randn(4, 12, 32)
    halves = [tiny(family).blocks[0] for _ in range(2)]
    for rank, block in enumerate(halves):
        for layer in map(block.get_submodule, block.column_parallel):
            for parameter in layer.parameters():
                parameter.data = parameter.data.chunk(2)[rank]
        for layer in map(block.get_submodule, block.row_parallel):
            layer.weight.data = layer.weight.data.chunk(2, dim=1)[rank].contiguous()
            if layer.bias is not None:
                layer.bias.data /= 2
    assert_same(
        sum(half.attention(hidden, context) for half in halves), model.blocks[0].attention(hidden, context)
    )
    assert_same(sum(half.mlp(hidden) for half in halves), model.blocks[0].mlp(hidden))


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_acts_in_training_only(family):
    model, (ids, _) = tiny(family, dropout=0.3), padded()
    assert not torch.equal(model(ids), model(ids))
    assert torch.equal(model.eval()(ids), tiny(family)(ids))


IDS = torch.ones(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("gpt2", {"input_ids": torch.ones(1, 17, dtype=torch.long)}, "17 tokens.*16 positions"),
        ("gpt2", {"input_ids": IDS[0]}, r"\[batch, length\]"),
        ("gpt2", {"input_ids": IDS.float()}, "torch.long"),
        ("gpt2", {"input_ids": IDS, "attention_mask": IDS[:, :3]}, r"attention_mask.*\[2, 4\]"),
        ("gpt2", {"input_ids": IDS, "labels": IDS[:, 1:]}, r"labels.*\[2, 4\]"),
        ("neox", {"input_ids": IDS, "token_type_ids": IDS}, "no token types"),
        ("bert", {"input_ids": IDS, "head": "classify"}, "no head 'classify'"),
        ("bert", {"input_ids": IDS, "labels": IDS, "next_sentence": IDS[:, 0]}, "pretrain or multitask"),
        ("bert", {"input_ids": IDS, "labels": IDS, "attention_mask": IDS[:1]}, "attention_mask"),
    ],
)
def test_a_wrong_call_names_the_cause(family, arguments, message):
    with pytest.raises(ModelError, match=message):
        tiny(family)(**arguments)
