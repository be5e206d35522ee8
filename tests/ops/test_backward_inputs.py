"""The kernels see only addresses, so a backward pass must be given what the forward pass saved."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import accel
from accel import Mask, ops
from accel.backends.cpu import block, matmul, pointwise
from accel.backends.cpu.attention import short_attention
from accel.errors import BackendError

pytestmark = pytest.mark.usefixtures("cpu_kernels")

NORM = [(8,), (8,)]
BLOCK = [*NORM, (24, 8), (24,), (8, 8), (8,), *NORM, (16, 8), (16,), (8, 16), (8,)]
FORM = {"heads": 2, "causal": True, "norm_first": True, "eps": 1e-5, "approximate": "none"}
KERNELS = {
    "layer_norm": (lambda x, w, b: pointwise.layer_norm(x, w, b, 1e-5), [(4, 8), *NORM]),
    "rms_norm": (lambda x, w: pointwise.rms_norm(x, w, 1e-5), [(4, 8), (8,)]),
    "gelu": (pointwise.gelu, [(4, 8)]),
    "swiglu": (pointwise.swiglu, [(4, 8), (4, 8)]),
    "rotary": (lambda x: pointwise.rotary(x, *torch.ones(2, 1, 1, 4, 4)), [(1, 2, 4, 8)]),
    "linear": (matmul.linear, [(32, 8), (4, 8), (4,)]),
    "attention": (lambda q, k, v: short_attention(q, k, v, Mask.causal(), 1.0), [(1, 2, 8, 4)] * 3),
    "block": (lambda x, *weights: block.transformer_block(x, weights, [32], **FORM), [(32, 8), *BLOCK]),
}
CHANGES = {"narrower": torch.Tensor.bfloat16, "shorter": lambda tensor: tensor[..., :1].clone()}


def call(name):
    kernel, shapes = KERNELS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return kernel(*inputs), inputs


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", KERNELS)
def test_a_hook_that_unpacks_another_tensor_is_refused(name, change):
    with saved_tensors_hooks(CHANGES[change], lambda packed: packed):
        output, _ = call(name)
    with pytest.raises(BackendError, match="in its place"):
        output.sum().backward()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "linear", "block"])
def test_a_weight_replaced_before_the_backward_pass_is_refused(name, change):
    output, (_, weight, *_) = call(name)
    weight.data = CHANGES[change](weight.data)
    with pytest.raises(BackendError, match="in its place"):
        output.sum().backward()


@pytest.mark.parametrize("name", KERNELS)
def test_a_hook_may_change_the_layout(name):
    torch.manual_seed(0)
    output, inputs = call(name)
    expected = torch.autograd.grad(output.square().sum(), inputs)
    torch.manual_seed(0)
    with saved_tensors_hooks(lambda tensor: torch.stack([tensor] * 2, -1), lambda packed: packed[..., 0]):
        output, inputs = call(name)
    torch.testing.assert_close(torch.autograd.grad(output.square().sum(), inputs), expected)


def test_operations_take_every_argument_by_name():
    x, weight = torch.randn(4, 8), torch.randn(8)
    torch.testing.assert_close(ops.gelu(x=x), torch.nn.functional.gelu(x))
    torch.testing.assert_close(ops.rms_norm(eps=0.1, weight=weight, x=x), torch.rms_norm(x, [8], weight, 0.1))
    with pytest.raises(TypeError, match="'x'"):
        ops.gelu()


def test_memory_usage_takes_force_as_deepspeeds_does(capsys):
    accel.see_memory_usage("shown", force=True)
    accel.see_memory_usage("hidden", force=False)
    assert [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()] == ["shown"]
