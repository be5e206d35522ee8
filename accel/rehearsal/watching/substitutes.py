"""What to use in place of each library that needs CUDA, and plain forms of their commonest parts."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from accel.simulators import rules
from accel.simulators.operators import tensors_in

_ATTENTION = "Use F.scaled_dot_product_attention or hw.attention, which take the card's fused kernel."
ADVICE = {
    "apex": "Use torch.autocast, torch.optim.AdamW(fused=True), nn.LayerNorm and torch's "
    "DistributedDataParallel, or accel.prepare, which picks them. Huawei's own apex has other class names.",
    "flash_attn": _ATTENTION,
    "flash_attn_interface": _ATTENTION,
    "xformers": _ATTENTION,
    "triton": "Write the kernel in PyTorch or take one of accel.ops, or port it to triton-ascend.",
    "transformer_engine": "Use torch.nn's layers under bf16 autocast.",
    **dict.fromkeys(("mamba_ssm", "causal_conv1d"), "Use the plain PyTorch path of Transformers' Mamba."),
    "cupy": "Use torch's own operators.",
    "pycuda": "Use torch's own operators.",
}


class Substitute:
    """Any name in such a library. It imports and decorates, and fails when it must compute."""

    __version__ = "99.0"

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        package = self._path.partition(".")[0]
        return _PLAIN_FORMS.get(f"{package}.{name}") or Substitute(f"{self._path}.{name}")

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """As a base class, it fails when the subclass is instantiated."""
        return (type("Substitute", (), {"__new__": lambda *args, **kwargs: self._refuse()}),)

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def _refuse(self) -> NoReturn:
        raise rules.broken("not-simulated", f"The run ends here, since nothing stands in for {self._path}.")

    def __getitem__(self, launch_grid: object) -> "Substitute":
        return self

    def __call__(self, *args: object, **kwargs: object) -> "Substitute":
        if tensors_in((args, kwargs)) or any(isinstance(each, (nn.Module, Iterator)) for each in args):
            self._refuse()
        return self


def _fused_adam(params: ParamsT, lr: float = 1e-3, adam_w_mode: bool = True, **options: Any) -> Optimizer:
    known = {name: options[name] for name in ("betas", "eps", "weight_decay", "amsgrad") if name in options}
    return (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(
        params, lr, **{"weight_decay": 0, **known}
    )


def _fused_sgd(params: ParamsT, lr: float, **options: Any) -> Optimizer:
    names = ("momentum", "dampening", "weight_decay", "nesterov")
    return torch.optim.SGD(params, lr, **{name: options[name] for name in names if name in options})


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    **options: Any,
) -> Tensor:
    options.pop("deterministic", None)
    is_plain = tuple(window_size) == (-1, -1) and not (causal and q.shape[1] != k.shape[1])
    if not is_plain or any(isinstance(value, Tensor) or value for value in options.values()):
        raise rules.broken("not-simulated", "The run ends here, since nothing stands in for this attention.")
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(
        q, k, v, None, dropout_p, causal, scale=softmax_scale, enable_gqa=grouped
    )
    return out.transpose(1, 2).contiguous()


def _efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: object = None,
    p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    causal = getattr(attn_bias, "_path", "").endswith(".LowerTriangularMask")
    return _flash_attention(query, key, value, p, scale, causal, bias=None if causal else attn_bias)


_PLAIN_FORMS = {
    "apex.FusedAdam": _fused_adam,
    "apex.FusedSGD": _fused_sgd,
    "apex.FusedLayerNorm": nn.LayerNorm,
    "apex.FusedRMSNorm": nn.RMSNorm,
    "apex.DistributedDataParallel": lambda module, **options: nn.parallel.DistributedDataParallel(module),
    "apex.convert_syncbn_model": nn.SyncBatchNorm.convert_sync_batchnorm,
    "apex.initialize": lambda models, optimizers=None, **options: (
        (models, optimizers) if optimizers else models
    ),
    "apex.scale_loss": lambda loss, *args, **options: nullcontext(loss),
    "apex.master_params": lambda optimizer: (
        each for group in optimizer.param_groups for each in group["params"]
    ),
    "flash_attn.flash_attn_func": _flash_attention,
    "flash_attn.flash_attn_qkvpacked_func": lambda qkv, *args, **options: _flash_attention(
        qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **options
    ),
    "xformers.memory_efficient_attention": _efficient_attention,
}
