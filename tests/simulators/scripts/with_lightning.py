"""Lightning knows no NPU, so there this runs with its CUDA calls redirected."""

import lightning
import shared
import torch
import torch.nn.functional as F


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = shared.model()

    def training_step(self, batch):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), shared.LR)

    def on_train_end(self):
        shared.report(self.layers[0].weight.device, self.layers[0].weight)


trainer = lightning.Trainer(max_steps=shared.STEPS, default_root_dir=shared.OUT, enable_progress_bar=False)
trainer.fit(Classifier(), torch.utils.data.DataLoader(shared.dataset(), shared.BATCH // trainer.world_size))
