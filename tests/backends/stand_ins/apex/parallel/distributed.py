import torch
import torch.distributed as dist


class DistributedDataParallel(torch.nn.Module):
    """Like apex's, it has no `no_sync`, is armed by its forward pass, and averages when backward ends."""

    built = ()
    reductions = 0

    def __init__(self, module, message_size=10000000, delay_allreduce=False):
        super().__init__()
        type(self).built += ((message_size, delay_allreduce),)
        self.module, self._enabled, self._armed = module, True, False
        for parameter in module.parameters():
            dist.broadcast(parameter.data, 0)
            if parameter.requires_grad:
                assert parameter.dtype != torch.bfloat16, "apex has no bucket for bf16"
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def enable_allreduce(self):
        self._enabled = True

    def disable_allreduce(self):
        self._enabled = False

    def forward(self, *inputs, **kwargs):
        result = self.module(*inputs, **kwargs)
        self._armed = self._armed or self._enabled
        return result

    def _on_gradient(self, parameter):
        if self._enabled and self._armed:
            self._armed = False
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self):
        type(self).reductions += 1
        for parameter in self.module.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
