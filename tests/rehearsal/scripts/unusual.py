"""Correct code that the watcher could disturb, and then faults that are easily missed."""

import flash_attn  # import: sim-npu sim-cuda
import torch
from flash_attn.modules.mha import MHA  # import: sim-npu sim-cuda
from torch import nn

assert flash_attn.__version__ and not isinstance(nn.Identity(), MHA)


class NeverBuilt(MHA):
    pass


class Truncated(nn.GRUCell):
    def forward(self, x, hidden):
        return super().forward(x, hidden.detach_())


x = torch.randn(3, 4, out=torch.empty(3, 4, device="cuda"))
cell = Truncated(4, 4).cuda()
cell(x, cell(x, x.clone()))
getattr(torch.jit, "script", lambda module: module)(nn.Linear(4, 4).cuda())(x)  # torch 2.16 has none.
torch.compile(cell)._orig_mod.state_dict()  # compile: sim-npu sim-cuda
torch.cuda.random.set_rng_state(torch.cuda.random.get_rng_state())
list(torch.utils.data.DataLoader(range(2), num_workers=1, worker_init_fn=torch.cuda.manual_seed_all))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.RReLU())
        self.gain = nn.Parameter(torch.ones(4)).cuda()

    def forward(self, x):  # values: sim-npu sim-cuda
        return self.layers(x) * self.gain


model = Net().cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    try:
        loss = nn.functional.cross_entropy(model(x), torch.tensor([0, 1, 2]))  # host-tensor: sim-npu sim-cuda
    except RuntimeError:
        continue
    print(loss)  # host-wait: sim-npu sim-cuda
    loss.backward()
    optimizer.step()
