import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel import Mask


def one_query_at_a_time(q, k, v, sees):
    """Attention with no mask tensor at all: each query takes a softmax over the keys that it sees."""
    rows, heads, queries, width = q.shape
    out = torch.zeros(q.shape, dtype=q.dtype) + 0 * (q + k.sum() + v.sum())
    for row in range(rows):
        for head in range(heads):
            shared = head * k.shape[1] // heads
            for query in range(queries):
                if keys := [key for key in range(k.shape[2]) if sees(row, query, key)]:
                    scores = k[row, shared, keys] @ q[row, head, query] / width**0.5
                    out[row, head, query] += scores.softmax(0) @ v[row, shared, keys]
    return out


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.integers(1, 2),
    heads=st.sampled_from([(1, 1), (2, 2), (2, 1), (4, 2)]),
    queries=st.integers(1, 5),
    cached=st.integers(0, 4),
    width=st.sampled_from([3, 16]),
    kinds=st.sets(st.sampled_from(["causal", "padding", "documents", "table"])),
    seed=st.integers(0, 99),
)
def test_any_mix_of_masks_matches_the_reference(
    accelerator, rows, heads, queries, cached, width, kinds, seed
):
    torch.manual_seed(seed)
    keys, device = queries + cached, accelerator.device
    real, document = torch.randint(2, (rows, keys)), torch.randint(2, (rows, keys))
    hidden = torch.rand(rows, queries, keys) < 0.3
    parts = {
        "causal": (Mask.causal(), lambda row, query, key: key <= query + cached),
        "padding": (Mask.padding(real.to(device)), lambda row, query, key: real[row, key]),
        "documents": (
            Mask.documents(document.to(device)),
            lambda row, query, key: document[row, key] == document[row, query + cached],
        ),
        "table": (Mask.from_tensor(hidden.to(device), "bool-hide"), lambda *at: not hidden[at]),
    }
    mask = Mask()
    for kind in sorted(kinds):
        mask &= parts[kind][0]
    # Laid out [rows, length, heads, width], as a model's projections leave them.
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]
    inputs = [torch.randn(rows, *shape, width) for shape in shapes]
    placed = [tensor.clone().to(device).requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]

    actual = accelerator.attention(*(tensor.transpose(1, 2) for tensor in placed), mask)
    expected = one_query_at_a_time(
        *(tensor.transpose(1, 2) for tensor in exact), lambda *at: all(parts[kind][1](*at) for kind in kinds)
    )
    upstream = torch.randn(expected.shape)
    actual.backward(upstream.to(device))
    expected.backward(upstream.double())

    torch.testing.assert_close(actual.detach().cpu(), expected.detach().float(), atol=2e-5, rtol=1e-4)
    for got, wanted in zip(placed, exact, strict=True):
        torch.testing.assert_close(got.grad.cpu(), wanted.grad.float(), atol=2e-5, rtol=1e-4)


class Shapes(TorchDispatchMode):
    """The last two sizes of every tensor made on one kind of device."""

    def __init__(self, device_type):
        super().__init__()
        self.device_type, self.seen = device_type, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf.device.type == self.device_type:
                self.seen.add(tuple(leaf.shape[-2:]))
        return result


def test_a_plain_causal_mask_makes_no_square_tensor(accelerator):
    length = 301
    q = torch.randn(1, 2, length, 16).to(accelerator.device).requires_grad_()
    with Shapes(accelerator.device_type) as plain:
        accelerator.attention(q, q, q, Mask.causal()).sum().backward()
    with Shapes(accelerator.device_type) as dense:
        accelerator.attention_mask(Mask.causal(), length, length)
    assert (length, length) not in plain.seen
    assert (length, length) in dense.seen
