"""accel's own models, small, with a batch for each task."""

import torch

import accel
from accel.models.builder import model_builder
from accel.plan.settings import Settings
from tests.engines.reference import LENGTH, RECIPE, VOCAB, batch_at, count_tokens, train

FAMILIES = ["gpt2", "neox", "internlm", "bert"]
MESHES = {
    "tensor": {"tensor_parallel": 2},
    "pipeline": {"pipeline": 2},
    "fsdp-tensor": {"engine": "fsdp", "tensor_parallel": 2},
    "fsdp-pipeline": {"engine": "fsdp", "pipeline": 2},
    "replicas-shards": {"shards": 2},
    "fsdp-pipeline-tensor": {"engine": "fsdp", "pipeline": 2, "tensor_parallel": 2},
}


def builder(family, task=None, **settings):
    sizes = {"layers": 3, "hidden": 32, "heads": 4, "seq_len": LENGTH}
    if family == "internlm":
        sizes["kv_heads"] = 2
    labels = ("a", "b", "c") if task in ("classify", "multitask") else None
    return model_builder(
        Settings(model=family, task=task, **sizes | settings), vocab_size=VOCAB, labels=labels
    )


def batches(task):
    def make(step):
        batch = batch_at(step)
        first = batch["input_ids"][:, 0]
        if task == "classify":
            return {**batch, "labels": first % 3}
        if task == "regress":
            return {**batch, "labels": first / VOCAB}
        if task not in ("pretrain", "multitask"):
            return batch
        rows = len(first)
        weights = [rows / count_tokens(batch).item(), 1, 1, 1][: 2 if task == "pretrain" else 4]
        batch |= {"next_sentence": first % 2, "weights": torch.tensor([weights] * rows)}
        return batch | ({"class_labels": first % 3, "scores": first / VOCAB} if task == "multitask" else {})

    return make


def loss_fn(model, batch):
    return model(**batch)


def counter(task):
    return count_tokens if task in (None, "lm", "mlm") else None


def prepare(family, task=None, model=None, **settings):
    return accel.prepare(builder(family, task, **(model or {})), **{**RECIPE, "lr": 3e-3, **settings})


def run_to(engine, steps, task=None):
    return train(engine, steps, loss_fn, counter(task), batches(task))


def evaluate(engine, task=None):
    return engine.eval_step(engine.shard(batches(task)(999)), loss_fn, counter(task))
