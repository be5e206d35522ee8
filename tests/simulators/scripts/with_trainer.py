"""Transformers' Trainer: half of the steps, a save, and the rest in a new Trainer that resumes."""

import shared
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainingArguments


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = shared.model()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


for steps, resume in ((shared.STEPS // 2, None), (shared.STEPS, True)):
    arguments = TrainingArguments(
        str(shared.OUT / "trainer"),
        max_steps=steps,
        per_device_train_batch_size=shared.BATCH // shared.WORLD_SIZE,
        learning_rate=shared.LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=shared.STEPS // 2,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"x": x, "labels": label} for x, label in shared.dataset()]
    trainer = Trainer(Classifier(), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resume)
    trainer.accelerator.wait_for_everyone()
weight = trainer.model.layers[0].weight
shared.report(weight.device, weight)
