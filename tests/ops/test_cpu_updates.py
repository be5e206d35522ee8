import pytest
import torch

from accel.backends.cpu import updates
from accel.optim import Lamb

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def trained(dtype, threads=1, transposed=False, **options):
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(dtype) for shape in [(), (3,), (211, 233)]]
    params += [
        torch.zeros(9, dtype=dtype),
        torch.ones(2, 5, dtype=dtype).t() if transposed else params[1] * 9,
    ]
    optimizer = Lamb(params, lr=0.05, **options)
    for _ in range(4):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(dtype)
        optimizer.step()
    return params


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"eps": 0.0, "betas": (0.5, 0.8)}], ids=str)
def test_kernel_matches_the_multi_tensor_form_in_fp64(options, monkeypatch):
    calls, run = [], updates.run
    monkeypatch.setattr(updates, "run", lambda *arguments: (calls.append(arguments[0]), run(*arguments)))
    expected = trained(torch.float64, **options)
    assert not calls
    torch.testing.assert_close(trained(torch.float32, **options), expected, check_dtype=False)
    assert calls.count("lamb_move") == 20


def test_strided_weights_take_the_multi_tensor_form():
    got, expected = (trained(dtype, transposed=True) for dtype in (torch.float32, torch.float64))
    torch.testing.assert_close(got, expected, check_dtype=False)


def test_bits_do_not_depend_on_the_thread_count():
    torch.testing.assert_close(trained(torch.float32, 3), trained(torch.float32, 1), rtol=0, atol=0)


def test_autograd_notices_the_update():
    weight = torch.ones(3, requires_grad=True)
    loss = weight.square().sum()
    loss.backward(retain_graph=True)
    Lamb([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("threads", [1, 3])
def test_squared_norms(threads):
    torch.set_num_threads(threads)
    tensors = [torch.randn(shape) for shape in [(), (2,), (4097,), (8192,), (1001, 999)]]
    tensors += [torch.tensor([1.0, poison, 1.0]) for poison in (torch.nan, -torch.inf)]
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors]).float()
    torch.testing.assert_close(updates.squared_norms(tensors), expected, rtol=5e-7, atol=0, equal_nan=True)
    assert updates.squared_norms([torch.ones(4)[::2]]) is NotImplemented
