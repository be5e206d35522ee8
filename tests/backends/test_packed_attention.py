"""Attention over packed, padded and document rows, against a dense formula on the host."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel import Mask
from accel.backends import kernel_checks, masked_attention
from accel.backends.base import DTYPES
from accel.data.batches import to_device
from accel.errors import MaskError, ModelError
from accel.host_copies import host_copy

LENGTHS = [9, 1, 14, 0, 13, 3]
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 6e-2}


def formula(q, k, v, sees):
    """For [..., heads, length, width]. A query that sees nothing gives zeros."""
    k, v = (part.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for part in (k, v))
    weights = (q @ k.mT * q.shape[-1] ** -0.5).exp() * sees
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-100) @ v


def assert_same_function(hw, actual, expected, shapes, precision="fp32"):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(DTYPES[precision]) for shape in shapes]
    placed = [tensor.clone().to(hw.device).requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    got, wanted = actual(*placed), expected(*exact)
    upstream = torch.randn(wanted.shape).to(got.dtype)
    got.backward(upstream.to(hw.device))
    wanted.backward(upstream.double())
    for one, other in zip([got, *(p.grad for p in placed)], [wanted, *(p.grad for p in exact)], strict=True):
        tolerance = TOLERANCE[precision]
        torch.testing.assert_close(
            one.detach().cpu().double(), other.detach(), atol=tolerance, rtol=tolerance
        )
    assert kernel_checks.dropped(hw) == {}


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("precision", "width", "kernels"),
    [("fp32", 16, True), ("fp16", 16, True), ("bf16", 16, True), ("fp32", 5, True), ("fp32", 16, False)],
)
def test_packed_sequences_see_only_themselves(accelerator, causal, precision, width, kernels):
    if precision not in accelerator.capabilities.dtypes:
        pytest.skip(f"this hardware has no {precision}")
    sequence = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    sees = sequence[:, None] == sequence
    sees = sees.tril() if causal else sees
    with kernel_checks.kernels_enabled(kernels):
        assert_same_function(
            accelerator,
            lambda *qkv: accelerator.packed_attention(*qkv, LENGTHS, causal=causal),
            lambda *qkv: formula(*(part.transpose(0, 1) for part in qkv), sees).transpose(0, 1),
            [(sum(LENGTHS), heads, width) for heads in (4, 2, 2)],
            precision,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_packed_dropout_drops_the_same_weights_in_both_passes(accelerator, dtype):
    """With equal scores and the identity as values, the output is the dropped weights themselves."""
    zeros = torch.zeros(64, 4, 32, dtype=dtype).to(accelerator.device)
    identity = torch.eye(32, dtype=dtype).repeat(2, 1)[:, None].repeat(1, 4, 1)
    values = identity.to(accelerator.device).requires_grad_()
    weights = accelerator.packed_attention(zeros, zeros, values, [32, 32], dropout=0.25)
    weights.sum().backward()
    weights = weights.detach().cpu().float()
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    by_key = weights.unflatten(0, (2, 32)).sum(1).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(values.grad.cpu().float()[..., 0], by_key, atol=1e-2, rtol=1e-2)


def test_wrong_lengths_and_layouts_are_explained(accelerator):
    q = torch.zeros(6, 2, 8, device=accelerator.device)
    with pytest.raises(MaskError, match=r"add up to 8 tokens, and there are 6.*not a running total"):
        accelerator.packed_attention(q, q, q, [2, 6])
    with pytest.raises(MaskError, match="cannot have -1 tokens"):
        accelerator.packed_attention(q, q, q, [7, -1])
    with pytest.raises(ModelError, match=r"\[tokens, heads, width\]"):
        accelerator.packed_attention(q[None], q[None], q[None], [6])
    assert accelerator.packed_attention(q[:0], q[:0], q[:0], []).shape == (0, 2, 8)


class Stored(TorchDispatchMode):
    """The last two sizes of each tensor on one kind of device, unless it only repeats one row."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.squares = device_type, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.device.type == self.device_type and leaf.dim() > 1:
                self.squares.add(tuple(leaf.shape[-2:]) if leaf.stride(-2) else ())
        return result


PLACES = torch.arange(150)
PADDINGS = {
    "right": torch.stack([PLACES < 140, PLACES < 7, PLACES < 0]),
    "both ends": torch.stack([PLACES >= 20, (PLACES > 3) & (PLACES < 99), PLACES >= 0]),
    "holes": torch.stack([PLACES % 7 != 3, PLACES < 50, PLACES % 2 == 0]),
}


@pytest.mark.parametrize("known", [True, False], ids=["moved by accel", "made on the device"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("padding", "split"), [("right", False), ("both ends", True), ("holes", True)])
def test_padding_and_documents_need_no_square_mask(accelerator, monkeypatch, known, causal, padding, split):
    monkeypatch.setattr(masked_attention, "DENSE_SCORES", 0)
    keep, ids = PADDINGS[padding], torch.stack([PLACES // 40, PLACES // 11 % 3, -PLACES // 90]) * split
    moved = to_device((keep, ids), accelerator.device)
    moved = moved if known else [tensor.clone() for tensor in moved]
    mask = Mask(causal) & Mask.padding(moved[0]) & (Mask.documents(moved[1]) if split else Mask())
    sees = (keep[:, None] & (ids[:, :, None] == ids[:, None]))[:, None]
    sees = sees.tril() if causal else sees
    with Stored(accelerator.device_type) as made:
        q = torch.zeros(3, 1, 150, 8, device=accelerator.device)
        accelerator.attention(q, q, q, mask)
    assert (150, 150) not in made.squares
    assert_same_function(
        accelerator,
        lambda *qkv: accelerator.attention(*qkv, mask),
        lambda *qkv: formula(*qkv, sees),
        [(3, heads, 150, 8) for heads in (2, 1, 1)],
    )


def test_the_host_knows_a_moved_tensor_and_its_views_until_it_is_written(accelerator):
    if accelerator.device_type == "cpu":
        pytest.skip("nothing moves")
    original = torch.arange(12).view(3, 4)
    moved = to_device(original, accelerator.device)
    original += 100
    assert host_copy(moved[1:, ::2]).tolist() == [[4, 6], [8, 10]]
    assert host_copy(moved + 1) is None
    moved[0].zero_()
    assert host_copy(moved) is None
