"""One query, four keys with equal scores, and values 1, 3, 10 and 20, unless a test says otherwise."""

import math

import pytest
import torch
import torch.nn.functional as F

from accel import Mask
from accel.backends.base import DTYPES
from accel.errors import MaskError, ModelError

CPU = torch.device("cpu")
T, N = True, False


def attend(hw, mask, dtype=torch.float32, rows=1, queries=1):
    q = torch.zeros(rows, 1, queries, 16, dtype=dtype, device=hw.device, requires_grad=True)
    k = torch.zeros(rows, 1, 4, 16, dtype=dtype, device=hw.device, requires_grad=True)
    v = (
        torch.tensor([1, 3, 10, 20], dtype=dtype)
        .view(4, 1)
        .repeat(rows, 1, 1, 16)
        .to(hw.device)
        .requires_grad_()
    )
    out = hw.attention(q, k, v, mask)
    out.sum().backward()
    assert all(part.grad.cpu().isfinite().all() for part in (q, k, v))
    return out.detach().cpu().float()[..., 0].flatten().tolist()


@pytest.fixture(params=["fp32", "bf16", "fp16"])
def dtype(request, accelerator):
    if request.param not in accelerator.capabilities.dtypes:
        pytest.skip(f"{accelerator.name} has no {request.param}")
    return DTYPES[request.param]


@pytest.mark.parametrize(
    ("values", "format", "answer"),
    [
        ([0.0, 0.0, -10000.0, -10000.0], "additive", 2.0),
        ([T, T, N, N], "bool-keep", 2.0),
        ([1, 1, 0, 0], "bool-keep", 2.0),
        ([T, T, N, N], "bool-hide", 15.0),
        ([0.0, math.log(3), -math.inf, -math.inf], "additive", 2.5),
        ([N, N, N, N], "bool-keep", 0.0),
        ([-math.inf] * 4, "additive", 0.0),
    ],
)
def test_a_users_tensor_in_any_format(accelerator, dtype, values, format, answer):
    mask = Mask.from_tensor(torch.tensor(values, device=accelerator.device), format)
    assert attend(accelerator, mask, dtype) == pytest.approx([answer], rel=2 * torch.finfo(dtype).eps)


def test_causal_aligns_to_the_last_key(accelerator):
    assert attend(accelerator, Mask.causal()) == pytest.approx([8.5])
    assert attend(accelerator, Mask.causal(), queries=2) == pytest.approx([14 / 3, 8.5])
    assert attend(accelerator, Mask.causal(), queries=5) == pytest.approx([0, 1, 2, 14 / 3, 8.5])


def test_padding_is_per_row_even_when_rows_equal_queries(accelerator):
    mask = Mask.padding(torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]], device=accelerator.device))
    assert attend(accelerator, mask, rows=2, queries=2) == pytest.approx([2, 2, 15, 15])


def test_documents_do_not_see_each_other(accelerator):
    packed = Mask.documents(torch.tensor([[7, 7, 2, 2]], device=accelerator.device))
    assert attend(accelerator, packed, queries=4) == pytest.approx([2, 2, 15, 15])
    assert attend(accelerator, packed & Mask.causal(), queries=4) == pytest.approx([1, 2, 10, 15])
    assert attend(accelerator, packed & Mask.causal()) == pytest.approx([15])


@pytest.mark.accel_requires("fp16")
def test_two_additive_masks_do_not_overflow_fp16(accelerator):
    lowest = torch.finfo(torch.float16).min
    causal = torch.full((4, 4), lowest, dtype=torch.float16).triu(1)
    padding = torch.tensor([lowest, 0, 0, lowest], dtype=torch.float16)
    parts = [Mask.from_tensor(part.to(accelerator.device), "additive") for part in (causal, padding)]
    mask = parts[0] & parts[1]
    assert attend(accelerator, mask, torch.float16, queries=4) == pytest.approx([0, 3, 6.5, 6.5], rel=2e-3)
    dense = mask.render("additive", 4, 4, CPU, torch.float16)
    assert dense.isfinite().all() and dense.float().softmax(-1).isfinite().all()


def test_a_mask_made_on_the_host_follows_the_queries(accelerator):
    assert attend(accelerator, Mask.padding(torch.tensor([[1, 1, 0, 0]]))) == pytest.approx([2])


def test_a_learned_bias_gets_its_gradient(accelerator):
    bias = torch.zeros(4, device=accelerator.device, requires_grad=True)
    attend(accelerator, Mask.from_tensor(bias, "additive"))
    assert bias.grad.tolist() == pytest.approx([16 * (value - 8.5) / 4 for value in (1, 3, 10, 20)], rel=1e-5)


def test_each_rendering_means_the_same_to_the_code_that_takes_it():
    torch.manual_seed(0)
    x = torch.randn(1, 4, 8)
    mask = Mask.causal() & Mask.padding(torch.tensor([[1, 1, 0, 1]]))
    dense = {
        name: mask.render(name, 4, 4, CPU, torch.float32) for name in ("bool-keep", "bool-hide", "additive")
    }
    expected = [[T, N, N, N], [T, T, N, N], [T, T, N, N], [T, T, N, T]]
    _, weights = torch.nn.MultiheadAttention(8, 1, batch_first=True)(x, x, x, attn_mask=dense["bool-hide"][0])
    assert (weights[0] > 0).tolist() == expected
    for name in ("bool-keep", "additive"):
        weights = F.scaled_dot_product_attention(x[None], x[None], torch.eye(4)[None, None], dense[name])
        assert (weights[0, 0] > 0).tolist() == expected


def test_the_dense_mask_is_4d_on_the_device_and_safe_to_change(accelerator):
    mask = Mask.padding(torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]]))
    first = accelerator.attention_mask(mask, 3, 4)
    before = first.tolist()
    assert (first.shape, first.device) == ((2, 1, 3, 4), accelerator.device)
    first.fill_(1)
    assert accelerator.attention_mask(mask, 3, 4).tolist() == before


def test_a_bare_tensor_has_no_dense_form(accelerator):
    with pytest.raises(MaskError, match="does not say what True means"):
        accelerator.attention_mask(torch.ones(2, 4), 4, 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mask.from_tensor(torch.ones(4), "bool_keep"), "Did you mean 'bool-keep'"),
        (lambda: Mask.from_tensor([1, 0], "bool-keep"), "not list"),
        (lambda: Mask.from_tensor(torch.ones(1, 1, 1, 1, 4), "bool-keep"), "1 to 4 dimensions"),
        (lambda: Mask.from_tensor(torch.tensor([0.0, -1e4]), "bool-keep"), "pass 'additive'"),
        (lambda: Mask.from_tensor(torch.tensor([0, -10000]), "bool-hide"), "pass 'additive'"),
        (lambda: Mask.from_tensor(torch.tensor([T, N]), "additive"), "holds floats"),
        (lambda: Mask.from_tensor(torch.tensor([0.0, 1.0]) * -math.inf, "additive"), "NaN"),
        (lambda: Mask.from_tensor(torch.tensor([0.0, math.inf]), "additive"), r"\+inf"),
        (lambda: Mask.padding(torch.ones(4)), r"\[batch, length\]"),
        (lambda: Mask.padding(torch.tensor([[0.0, -1e4]])), "additive mask"),
        (lambda: Mask.documents(None), "not NoneType"),
        (lambda: Mask.from_tensor(torch.rand(4), "additive").render("bool-hide", 1, 4, CPU, None), "bias"),
    ],
)
def test_a_tensor_that_is_not_what_it_is_said_to_be_is_refused(build, message):
    with pytest.raises(MaskError, match=message):
        build()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(2, 4, dtype=torch.bool), "does not say what True means"),
        (Mask.padding(torch.ones(2, 3)), "does not fit 2 queries and 4 keys"),
        (Mask.padding(torch.ones(3, 4)), "for 3 rows"),
        (Mask.documents(torch.ones(2, 2)), "one number for every key"),
        (Mask.from_tensor(torch.ones(2, 4), "bool-keep"), r"could be \[batch, keys\] or \[queries, keys\]"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(accelerator, mask, message):
    with pytest.raises(MaskError, match=message):
        attend(accelerator, mask, rows=2, queries=2)


@pytest.mark.parametrize(
    ("k_shape", "v_shape"),
    [
        ((2, 4, 8),) * 2,
        ((2, 3, 4, 8),) * 2,
        ((1, 4, 4, 8),) * 2,
        ((2, 4, 4, 6),) * 2,
        ((2, 4, 4, 8), (2, 4, 5, 8)),
    ],
)
def test_keys_that_do_not_fit_the_queries_are_refused(accelerator, k_shape, v_shape):
    tensors = [torch.zeros(shape, device=accelerator.device) for shape in ((2, 4, 4, 8), k_shape, v_shape)]
    with pytest.raises(ModelError, match="batch, heads, length, width"):
        accelerator.attention(*tensors)
