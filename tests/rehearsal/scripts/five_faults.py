"""Each planted fault is marked with the rule that reports it, and the backends that have the rule."""

import numpy
import torch
import torch.nn.functional as F
from apex.optimizers import FusedAdam  # import: sim-npu sim-cuda
from torch import nn

try:
    import flash_attn
except ImportError:
    flash_attn = None

device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(20, 16), nn.Embedding(8, 16), nn.Linear(16, 20)

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(8))  # host-tensor: sim-npu sim-cuda
        x = x + torch.from_numpy(numpy.ones(16)).to(device).float()  # float64: sim-npu
        x = x + torch.special.bessel_j0(x.detach())  # host-fallback: sim-npu
        mask = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
        if x.device.type != "cpu":
            mask = mask.T.clone()  # values: sim-npu sim-cuda
        x = F.scaled_dot_product_attention(x, x, x, mask)  # math-attention: sim-npu sim-cuda
        if x.isnan().any():  # host-wait: sim-npu sim-cuda
            print("diverged")
        return self.head(x)


try:
    torch.zeros(1, dtype=torch.float64, device=device)
except RuntimeError:
    print("no float64")

model = Net().to(device)
optimizer = FusedAdam(model.parameters(), lr=1e-2)
while True:
    ids = torch.randint(20, (4, 8), device=device)
    logits = model(ids)
    loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), logits.argmax(-1).numpy())  # numpy: sim-npu sim-cuda
