"""Padding is skipped and documents are kept apart, on every backend, with the results of separate rows."""

import pytest
import torch

from accel.data.batches import to_device
from accel.errors import ModelError
from tests.models.tiny import FAMILIES, FAMILY_TASKS, assert_same, batch_for, gradients, padded, tiny


@pytest.mark.parametrize(("family", "task"), FAMILY_TASKS)
def test_a_batch_that_the_host_knows_is_packed_and_gives_the_same_gradients(accelerator, family, task):
    model, batch, seen = tiny(family, task=task), batch_for(task), []
    expected = gradients(model, model(**batch)["loss"])
    model.to(accelerator.device).blocks[0].register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape)
    )
    assert_same(gradients(model, model(**to_device(batch, accelerator.device))["loss"]), expected)
    assert seen == [(int(batch["attention_mask"].sum()), 32)]


@pytest.mark.parametrize("known", [True, False], ids=["moved by accel", "made on the device"])
@pytest.mark.parametrize("family", FAMILIES)
def test_documents_in_one_row_equal_rows_of_their_own(accelerator, family, known):
    model, (ids, _) = tiny(family), padded((12, 12))
    # A number may come again: a document is a run of equal ids. The second row ends in padding.
    documents = torch.tensor([[7] * 5 + [2] * 1 + [7] * 6, [0] * 3 + [1] * 9])
    keep = torch.arange(12) < torch.tensor([[12], [10]])
    alone = [ids[0, :5], ids[0, 5:6], ids[0, 6:], ids[1, :3], ids[1, 3:10]]
    logits = torch.cat([model(one[None])[0] for one in alone])
    expected = gradients(model, torch.nn.functional.cross_entropy(logits, ids[keep]))

    batch = {"input_ids": ids, "attention_mask": keep, "document_ids": documents}
    batch = to_device(batch | {"labels": ids.masked_fill(~keep, -100)}, accelerator.device)
    batch = batch if known else {name: tensor.clone() for name, tensor in batch.items()}
    model.to(accelerator.device)
    assert_same(gradients(model, model(**batch)["loss"]), expected)
    del batch["labels"]
    assert_same(model(**batch).cpu()[keep], logits)


def test_documents_are_refused_behind_a_soft_prompt():
    ids, _ = padded()
    with pytest.raises(ModelError, match=r"soft prompt.*Leave document_ids out"):
        tiny("gpt2", soft_prompt=2)(ids, document_ids=ids)
    with pytest.raises(ModelError, match=r"document_ids must be a tensor of shape \[4, 12\]"):
        tiny("gpt2")(ids, document_ids=ids[0])
