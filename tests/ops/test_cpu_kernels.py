"""Each compiled kernel against its plain form in fp64, gradients included."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import accel
from accel import Mask, ops
from accel.backends.attention import sdpa_attention
from accel.backends.cpu import block, library, matmul, pointwise
from accel.backends.cpu.attention import packed_attention, short_attention
from accel.backends.packing import Lengths
from accel.ops import reference
from tests.conftest import unavailable


def multiply_with(sgemm):
    library.run("use_sgemm", sgemm)


@pytest.fixture(autouse=True)
def own_matmul(cpu_kernels):
    """Whatever the processor, since only these promise the same bits on any number of threads."""
    multiply_with(None)
    yield
    multiply_with(None if library.prefers_own_matmul() else library.torch_sgemm())


@pytest.fixture(params=["own", "torch's"])
def either_matmul(request, own_matmul):
    if request.param == "torch's":
        multiply_with(library.torch_sgemm() or unavailable("this torch exports no sgemm"))


def draw(*shape):
    return torch.randn(shape, requires_grad=True)


def outcome(function, arguments):
    result = function(*arguments)
    assert result is not NotImplemented
    leaves = [value for value in arguments if torch.is_tensor(value) and value.requires_grad]
    outer = torch.arange(result.numel()).sin().view(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, leaves, outer)]


def widened(arguments):
    return [
        a.detach().double().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in arguments
    ]


def check(kernel, plain, *arguments):
    for got, expected in zip(outcome(kernel, arguments), outcome(plain, widened(arguments)), strict=True):
        size = max(expected.abs().max().item(), 1.0)
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=4e-6 * size)


def attend(mask):
    return lambda q, k, v: short_attention(q, k, v, mask, 0.3)


def attend_plainly(mask):
    return lambda q, k, v: sdpa_attention(q, k, v, mask, 0.3, 0.0)


def block_inputs(tokens, width, mlp):
    layers = [(width,), (3 * width, width), (width, width), (width,), (mlp, width), (width, mlp)]
    pairs = [(draw(*shape) * (shape[1] ** -0.5 if shape[1:] else 1), draw(shape[0])) for shape in layers]
    return [draw(tokens, width), *(tensor for pair in pairs for tensor in pair)]


def as_block(function, lengths=(70, 0, 1, 33, 107), causal=True, norm_first=True, approximate="tanh"):
    options = {
        "heads": 3,
        "causal": causal,
        "norm_first": norm_first,
        "eps": 1e-5,
        "approximate": approximate,
    }
    return lambda hidden, *weights: function(hidden, weights, lengths, **options)


# Sizes that are no multiple of a vector or tile, with enough work for several threads.
CASES = {
    "layer_norm": (pointwise.layer_norm, lambda: (draw(3, 211, 77), draw(77), draw(77), 1e-5)),
    "rms_norm": (pointwise.rms_norm, lambda: (draw(3, 211, 77), draw(77), 1e-6)),
    "gelu": (pointwise.gelu, lambda: (draw(211, 233) * 4, "none")),
    "gelu-tanh": (pointwise.gelu, lambda: (draw(211, 233) * 4, "tanh")),
    "swiglu": (pointwise.swiglu, lambda: (draw(211, 233) * 4, draw(211, 233))),
    "rotary": (pointwise.rotary, lambda: (draw(3, 4, 173, 26), *torch.randn(2, 3, 1, 173, 11))),
    "block": (as_block(block.transformer_block), lambda: block_inputs(211, 57, 200)),
    "linear": (matmul.linear, lambda: (draw(3, 47, 101), draw(83, 101), draw(83))),
    "attention": (
        attend(Mask.causal()),
        lambda: (draw(2, 4, 53, 20), draw(2, 2, 53, 20), draw(2, 2, 53, 20)),
    ),
}
every_kernel = pytest.mark.parametrize("name", CASES)


def case(name):
    kernel, make = CASES[name]
    adapted = {"attention": attend_plainly(Mask.causal()), "block": as_block(reference.transformer_block)}
    plain = adapted.get(name) or getattr(reference, kernel.__name__)
    return kernel, plain, list(make())


@every_kernel
def test_matches_the_plain_form(name):
    kernel, plain, arguments = case(name)
    check(kernel, plain, *arguments)


@every_kernel
def test_strided_inputs_and_an_expanded_gradient(name):
    kernel, plain, arguments = case(name)
    arguments = [torch.stack([a, a], -1)[..., 0] if torch.is_tensor(a) else a for a in arguments]
    check(lambda *a: kernel(*a).sum(-1), lambda *a: plain(*a).sum(-1), *arguments)


@every_kernel
def test_bits_do_not_depend_on_the_thread_count(name):
    kernel, _, arguments = case(name)
    results = []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        results.append(outcome(kernel, arguments))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@every_kernel
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_overflow_reaches_the_result_and_the_gradients(name, poison):
    kernel, _, arguments = case(name)
    arguments[0].detach().view(-1)[0] = poison
    result, *gradients = outcome(kernel, arguments)
    assert not result.isfinite().all()
    # A rotation's gradient does not depend on what was rotated.
    assert name == "rotary" or not all(gradient.isfinite().all() for gradient in gradients)


@every_kernel
def test_activation_checkpointing_changes_nothing(name):
    kernel, _, arguments = case(name)
    again = outcome(lambda *a: checkpoint(kernel, *a, use_reentrant=False), arguments)
    torch.testing.assert_close(again, outcome(kernel, arguments), rtol=0, atol=0)


class Subclass(torch.Tensor):
    pass


@every_kernel
def test_declines_what_it_cannot_read(name):
    kernel, _, (first, *rest) = case(name)
    for unfit in (first.double(), first.bfloat16(), first.to("meta"), first[:0], first.as_subclass(Subclass)):
        assert kernel(unfit, *rest) is NotImplemented
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert kernel(first, *rest) is NotImplemented
    if not name.startswith("gelu"):
        assert kernel(first[..., :5], *rest) is NotImplemented


def test_public_functions_use_the_kernel_or_else_the_plain_form():
    x = draw(40, 8)
    assert type(ops.gelu(x, approximate="tanh").grad_fn).__name__ == "_GeluBackward"
    torch.testing.assert_close(ops.gelu(x.double()), reference.gelu(x.double()))
    torch.testing.assert_close(torch.vmap(ops.gelu)(x), reference.gelu(x))
    assert ops.gelu(x.to("meta")).is_meta
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.Linear(8, 3)(x).dtype == torch.bfloat16


def test_compiled_code_gives_the_same_loss_and_gradients():
    hw, targets = accel.get_accelerator("cpu"), torch.arange(40) % 7

    def loss(x, weight, scale):
        x = ops.gelu(ops.rms_norm(x, scale, 1e-6))[None, None]
        return ops.linear_cross_entropy(hw.attention(x, x, x, Mask.causal())[0, 0], weight, None, targets)

    arguments = (draw(40, 8), draw(7, 8), draw(8))
    torch.testing.assert_close(
        outcome(torch.compile(loss, backend="eager"), arguments), outcome(loss, arguments)
    )


def test_second_derivative_is_refused_not_dropped():
    x = draw(40, 8)
    with pytest.raises(accel.AccelError, match="ACCEL_CPU_KERNELS=0"):
        torch.autograd.grad(pointwise.gelu(x).sum(), x, create_graph=True)
    with pytest.raises(accel.AccelError, match="take the model's logits"):
        torch.autograd.grad(ops.VocabularyHead(8, 3)(x, torch.arange(40) % 3), x, create_graph=True)


def test_weight_released_before_the_backward_pass_is_an_error_not_a_crash():
    weight = draw(8, 8)
    y = matmul.linear(draw(40, 8), weight, None)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="released"):
        y.sum().backward()


def test_norm_of_rows_far_from_zero_keeps_its_precision():
    x, weight, bias = draw(5, 1024) + 1000, torch.ones(1024), torch.zeros(1024)
    expected = reference.layer_norm(*widened([x, weight, bias]), 1e-5)
    assert (pointwise.layer_norm(x, weight, bias, 1e-5) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_over_its_whole_range(approximate):
    x = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e9, -100, 100, 1e9])]).requires_grad_()
    got, expected = (
        outcome(pointwise.gelu, [x, approximate]),
        outcome(reference.gelu, widened([x, approximate])),
    )
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("trainable", [(True, False, False), (False, True, False), (False, False, True)])
def test_linear_with_frozen_parts(trainable):
    tensors = [torch.randn(shape) for shape in [(40, 9), (5, 9), (5,)]]
    check(matmul.linear, reference.linear, *map(torch.Tensor.requires_grad_, tensors, trainable))


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 17, 9), (100, 3, 800), (5, 700, 400), (131, 65, 64), (600, 530, 520)], ids=str
)
@pytest.mark.parametrize("threads", [1, 4])
def test_matmuls_in_every_layout(sizes, threads, either_matmul):
    torch.set_num_threads(threads)
    m, n, k = sizes

    def layouts(rows, columns):
        return (
            torch.randn(rows, columns),
            torch.randn(columns, rows).t(),
            torch.randn(rows, columns, 2)[..., 0],
        )

    for a in layouts(m, k):
        for b in layouts(k, n):
            start, exact = torch.randn(m, n), (a.double() @ b.double()).float()
            added = matmul.multiply_into(start.clone(), a, b, True)
            written = matmul.multiply_into(torch.full((m, n), math.nan), a, b, False)
            torch.testing.assert_close([added, written], [start + exact, exact], rtol=0, atol=3e-4)


@pytest.mark.parametrize("vocabulary", [1, 65, 50257])
def test_cross_entropy_rows(vocabulary):
    logits, targets = torch.randn(6, vocabulary) * 5, torch.randint(vocabulary, (6,))
    targets[1] = ops.IGNORED
    logits[2] = 0
    logits[2, 0] = 17  # A confident row, whose other terms each vanish beside the first in fp32.
    wide = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(wide, targets, reduction="none")
    (expected.sum() * 0.25).backward()
    losses = matmul.cross_entropy_rows(logits, targets, torch.tensor(0.25))
    torch.testing.assert_close(
        [losses, logits], [expected, wide.grad], check_dtype=False, rtol=5e-6, atol=2e-7
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_overflowed_logit_spoils_its_own_row(poison):
    logits = torch.randn(2, 19)
    logits[0, 18] = poison
    losses = matmul.cross_entropy_rows(logits, torch.tensor([3, 3]), torch.tensor(1.0))
    assert losses.isnan().tolist() == logits.isnan().all(-1).tolist() == [True, False]


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "frozen", [slice(0), slice(1, None), slice(1, None, 2)], ids=["none", "all", "weights"]
)
@pytest.mark.parametrize("lean_from", [0, math.inf], ids=["lean", "keeping all"])
def test_block_in_each_form(norm_first, frozen, lean_from, either_matmul, monkeypatch):
    monkeypatch.setattr(block, "LEAN_FROM", lean_from)
    arguments = block_inputs(60, 12, 7)
    arguments[frozen] = [tensor.detach() for tensor in arguments[frozen]]
    form = {"lengths": (9, 51), "causal": norm_first, "norm_first": norm_first, "approximate": "none"}
    check(
        as_block(block.transformer_block, **form), as_block(reference.transformer_block, **form), *arguments
    )


MASKS = {
    "none": lambda queries, keys: Mask(),
    "causal": lambda queries, keys: Mask.causal(),
    "padded": lambda queries, keys: Mask.padding(torch.arange(keys) < torch.tensor([[keys], [3], [0]])),
    "left-padded": lambda queries, keys: (
        Mask.causal() & Mask.padding(torch.arange(keys) >= torch.tensor([[5]]))
    ),
    "scattered": lambda queries, keys: Mask.from_tensor(
        torch.rand(3, 4, keys, queries).mT < 0.3, "bool-keep"
    ),
    "by-query": lambda queries, keys: Mask.from_tensor(torch.rand(1, queries, 1) < 0.5, "bool-keep"),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("queries", "keys", "width"), [(64, 64, 32), (9, 75, 5), (50, 11, 40)])
def test_attention_under_each_mask(mask, queries, keys, width):
    mask = MASKS[mask](queries, keys)
    q, (k, v) = draw(3, queries, 4, width).transpose(1, 2), draw(2, 3, 2, keys, width)
    check(attend(mask), attend_plainly(mask), q, k, v)


def test_attention_when_only_some_queries_get_a_gradient():
    mask = Mask.causal()
    arguments = [draw(1, 2, 80, 8) for _ in range(3)]
    check(
        lambda *a: attend(mask)(*a)[:, :, 30:35], lambda *a: attend_plainly(mask)(*a)[:, :, 30:35], *arguments
    )


@pytest.mark.parametrize(("causal", "key_lengths"), [(True, None), (False, None), (False, [3, 40, 1, 9])])
def test_packed_attention_matches_each_sequence_alone(causal, key_lengths):
    lengths = Lengths([70, 1, 26, 5], torch.device("cpu"))
    key_lengths = Lengths(key_lengths, torch.device("cpu")) if key_lengths else lengths
    inputs = [torch.randn(lengths.total, 6, 20), *torch.randn(2, key_lengths.total, 2, 20)]
    ours, exact = ([x.to(dtype).requires_grad_() for x in inputs] for dtype in (torch.float32, torch.float64))
    out = packed_attention(*ours, lengths, key_lengths, causal, 0.3, 0.0)
    sides = (lengths, key_lengths, key_lengths)
    parts = [x.transpose(0, 1).split(side.each, 1) for x, side in zip(exact, sides, strict=True)]
    attend = partial(F.scaled_dot_product_attention, is_causal=causal, scale=0.3, enable_gqa=True)
    expected = torch.cat([attend(*one) for one in zip(*parts, strict=True)], 1).transpose(0, 1)
    outer = torch.randn_like(out)
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, ours, outer)],
        [x.float() for x in (expected, *torch.autograd.grad(expected, exact, outer.double()))],
    )


def test_packed_attention_drops_independent_weights_and_the_same_ones_in_the_backward_pass():
    count, heads, length = 8, 4, 48
    lengths = Lengths([length] * count, torch.device("cpu"))
    q, k, v = (torch.randn(count * length, heads, length, requires_grad=True) for _ in range(3))

    def attend(values, seed):
        torch.manual_seed(seed)
        return packed_attention(q, k, values, lengths, lengths, False, 0.1, 0.25)

    def by_head(x):
        return x.unflatten(0, (count, length)).transpose(1, 2)

    # With one-hot values, the output is the weights themselves.
    one_hot = torch.eye(length).repeat(count, 1)[:, None].expand_as(v)
    kept, other = (by_head(attend(one_hot, seed)) != 0 for seed in (1, 2))
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    for neighbour in (other, *(kept.roll(1, dim) for dim in range(4))):
        assert (kept & neighbour).float().mean() == pytest.approx(0.75**2, abs=0.01)
    out = by_head(attend(v, 1))
    expected = ((by_head(q) @ by_head(k).mT * 0.1).softmax(-1) * kept / 0.75) @ by_head(v)
    outer = torch.randn_like(out)
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, (q, k, v), outer)] for y in (out, expected)), atol=1e-5, rtol=1e-4
    )
