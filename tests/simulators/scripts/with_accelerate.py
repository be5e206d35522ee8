import shared
import torch
import torch.nn.functional as F
from accelerate import Accelerator

accelerator = Accelerator()
model = shared.model()
loader = torch.utils.data.DataLoader(shared.dataset(), shared.BATCH // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), shared.LR), loader)
for _ in range(shared.STEPS):
    for x, labels in loader:
        accelerator.backward(F.cross_entropy(model(x), labels))
        optimizer.step()
        optimizer.zero_grad()
assert len(accelerator.gather(labels)) == shared.BATCH
weight = accelerator.unwrap_model(model)[0].weight
shared.report(weight.device, weight)
