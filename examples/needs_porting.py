"""Written for a GPU, with two faults for `accel rehearse` to find on Ascend."""

import numpy
import torch

model = torch.nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.from_numpy(numpy.random.rand(4, 8)).cuda().float()
    loss = torch.special.bessel_j0(x).mul(model(x)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
