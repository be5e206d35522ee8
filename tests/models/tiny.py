"""Small models and batches for the tests of this folder."""

import torch

from accel.models import build_model
from accel.models.families import all_families

VOCAB = 53
TASKS = {name: family.tasks for name, family in all_families().items()}
FAMILIES = list(TASKS)
DECODERS = ["gpt2", "neox", "internlm"]
FAMILY_TASKS = [(family, task) for family, tasks in TASKS.items() for task in tasks]


def sizes(family, **options):
    grouped = {"kv_heads": 2} if family == "internlm" else {}
    return {"vocab_size": VOCAB, "layers": 2, "hidden": 32, "heads": 4, "seq_len": 16, **grouped, **options}


def scramble(model):
    """Fresh biases are zero and fresh norms one, which would hide a mix-up among them."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def tiny(family, **options):
    return scramble(build_model(family, **sizes(family, **options)))


def padded(lengths=(9, 3, 7, 1), width=12, vocab=VOCAB, seed=0):
    ids = torch.randint(3, vocab, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    keep = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    return ids * keep, keep


def batch_for(task):
    ids, keep = padded()
    batch = {"input_ids": ids, "attention_mask": keep}
    if task == "lm":
        return batch | {"labels": ids.roll(-1, 1).masked_fill(keep == 0, -100)}
    if task == "classify":
        return batch | {"labels": torch.tensor([0, 1, 1, 0])}
    if task == "regress":
        return batch | {"labels": torch.tensor([0.5, -1.0, 2.0, 0.0])}
    positions = torch.tensor([[1, 4, 8], [2, -1, -1], [0, 6, -1], [-1, -1, -1]])
    labels = torch.full_like(ids, -100)
    for row, columns in enumerate(positions):
        labels[row, columns[columns >= 0]] = ids[row, columns[columns >= 0]]
    batch |= {"labels": labels, "masked_positions": positions, "token_type_ids": ids % 2}
    if task != "mlm":
        batch["next_sentence"] = torch.tensor([0, 1, 1, -100])
    if task == "multitask":
        batch["class_labels"] = torch.tensor([-100, -100, 1, 0])
        batch["scores"] = torch.tensor([torch.nan, 1.5, torch.nan, torch.nan])
    return batch


def moved(batch, device):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
