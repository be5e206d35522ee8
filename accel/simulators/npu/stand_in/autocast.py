"""Autocast on the device, with torch_npu's choice of precision for each operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.simulators.npu.stand_in.tensors import on_device
from accel.simulators.rules import broken

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]

_HALF = """
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linear matmul mm mv
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
    gru_cell lstm_cell prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FULL = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp reciprocal rsqrt sinh softplus tan
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor group_norm layer_norm native_layer_norm
    cdist cosine_similarity dist frobenius_norm.dim nuclear_norm nuclear_norm.dim pdist renorm
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d
    poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax.int norm.Scalar norm.ScalarOpt_dim
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"


def _castable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and on_device(value)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _castable(value) else value


def _half(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def _full(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    return (
        torch.float32 if any(_castable(arg) and arg.dtype == torch.float32 for arg in args) else _half(args)
    )


def _kernel(full_name: str, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Callable[..., Any]:
    name, _, overload = full_name.partition(".")
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEY):
            dtype = choose(args)
            return operator(*(_cast(arg, dtype) for arg in args), **kwargs)

    return kernel


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise broken(
        "autocast",
        "binary_cross_entropy is unsafe under autocast. Drop the sigmoid and use "
        "binary_cross_entropy_with_logits.",
    )


def register_autocast(library: torch.library.Library, every_namespace: torch.library.Library) -> None:
    every_namespace.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, choose in ((_HALF, _half), (_FULL, _full), (_WIDEST, _widest)):
        for name in names.split():
            library.impl(name, _kernel(name, choose), "AutocastPrivateUse1")
    library.impl("binary_cross_entropy", _refuse_binary_cross_entropy, "AutocastPrivateUse1")
