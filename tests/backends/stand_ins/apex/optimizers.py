import torch

from apex import multi_tensor_apply


class _Fused(torch.optim.Optimizer):
    steps_taken = 0

    def __init__(self, params, **defaults):
        super().__init__(params, defaults)
        if not multi_tensor_apply.available:
            raise RuntimeError(f"apex.optimizers.{type(self).__name__} requires cuda extensions")

    def zero_grad(self):
        super().zero_grad(set_to_none=True)

    @torch.no_grad()
    def step(self, closure=None):
        type(self).steps_taken += 1
        divisor = self._divisor()
        for group in self.param_groups:
            assert group["params"], "apex reads the first parameter of each group"
            group["step"] = group.get("step", 0) + 1
            assert type(group["step"]) is int
            live = [p for p in group["params"] if p.grad is not None]
            # The kernel is launched at the last tensor's last chunk, and an empty one has none.
            for p in live if live and live[-1].numel() else ():
                assert type(p.data) is torch.Tensor and p.is_contiguous() and p.grad.is_contiguous()
                assert p.grad.dtype == p.dtype == torch.float32
                if not self.state[p]:
                    self.state[p].update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
                self._apply(p, self._direction(p, p.grad / divisor, group), group)

    def _direction(self, p, grad, group):
        first, second = self.state[p]["exp_avg"], self.state[p]["exp_avg_sq"]
        decay = group["weight_decay"] * p
        grad = grad if self.adam_w_mode else grad + decay
        first.lerp_(grad, 1 - group["betas"][0])
        second.lerp_(grad * grad, 1 - group["betas"][1])
        shares = [1 - beta ** group["step"] if group["bias_correction"] else 1 for beta in group["betas"]]
        direction = first / shares[0] / ((second / shares[1]).sqrt() + group["eps"])
        return direction + decay if self.adam_w_mode else direction


class FusedAdam(_Fused):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-8,
        adam_w_mode=True,
        weight_decay=0.0,
        amsgrad=False,
        set_grad_none=True,
    ):
        options = {"bias_correction": bias_correction, "weight_decay": weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, **options)
        self.adam_w_mode = adam_w_mode

    def _divisor(self):
        return 1.0

    def _apply(self, p, direction, group):
        p -= group["lr"] * direction


class FusedLAMB(_Fused):
    def __init__(
        self,
        params,
        lr=1e-3,
        bias_correction=True,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0.01,
        amsgrad=False,
        adam_w_mode=True,
        grad_averaging=True,
        set_grad_none=True,
        max_grad_norm=1.0,
        use_nvlamb=False,
    ):
        options = {"bias_correction": bias_correction, "weight_decay": weight_decay}
        super().__init__(params, lr=lr, betas=betas, eps=eps, max_grad_norm=max_grad_norm, **options)
        self.adam_w_mode, self.use_nvlamb = adam_w_mode, use_nvlamb

    def _divisor(self):
        """Infinite for a limit of 0, which so wipes the gradients."""
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        return (torch.nn.utils.get_total_norm(grads) / self.defaults["max_grad_norm"]).clamp(min=1)

    def _apply(self, p, direction, group):
        p.grad.copy_(direction)
        adaptive = (self.use_nvlamb or group["weight_decay"]) and p.any() and direction.any()
        p -= group["lr"] * (p.norm() / direction.norm() if adaptive else 1) * direction
