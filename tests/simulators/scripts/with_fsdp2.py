"""FSDP2 through `torch.accelerator`, from a model that is built on the meta device."""

import shared
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard

assert torch.accelerator.device_count() == shared.WORLD_SIZE
device = torch.device(torch.accelerator.current_accelerator().type, shared.LOCAL_RANK)
torch.accelerator.set_device_index(shared.LOCAL_RANK)
if not dist.is_initialized():
    dist.init_process_group(dist.get_default_backend_for_device(device))
with torch.device("meta"):
    model = shared.model()
for module in (model[0], model[3], model):
    fully_shard(module)
model.to_empty(device=device)
set_model_state_dict(model, shared.model().state_dict(), options=StateDictOptions(full_state_dict=True))
optimizer = torch.optim.Adam(model.parameters(), shared.LR)
x, labels = (column.to(device) for column in shared.own_rows())
for _ in range(shared.STEPS):
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
shared.report(model[0].weight.device, model[0].weight.full_tensor())
