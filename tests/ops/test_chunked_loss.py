import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel import ops
from accel.errors import ModelError
from accel.ops import chunked_loss, reference

VOCABULARY, WIDTH = 53, 12


@pytest.fixture(autouse=True)
def chunks_of_eight_rows(monkeypatch):
    monkeypatch.setattr(chunked_loss, "HOST_CHUNK", 8 * VOCABULARY)
    monkeypatch.setattr(chunked_loss, "DEVICE_CHUNK", 8 * VOCABULARY)


def inputs(
    device="cpu", rows=29, dtype=torch.float32, trainable=(True, True, True), ignored=slice(0, None, 3)
):
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)]
    tensors = [torch.randn(shape, generator=generator).to(dtype).to(device) for shape in shapes]
    targets = torch.randint(VOCABULARY, (rows,), generator=generator)
    targets[ignored] = ops.IGNORED
    return [*map(torch.Tensor.requires_grad_, tensors, trainable), targets.to(device)]


def outcome(function, arguments, factor=1.0):
    loss = function(*arguments)
    leaves = [tensor for tensor in arguments if tensor is not None and tensor.requires_grad]
    return [loss.detach().cpu(), *(g.cpu() / factor for g in torch.autograd.grad(loss * factor, leaves))]


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"rows": 0},
        {"rows": 2},
        {"rows": 16},
        {"ignored": slice(None)},
        {"ignored": slice(0, 8)},
        {"trainable": (True, False, False)},
        {"trainable": (False, True, False)},
    ],
    ids=str,
)
@pytest.mark.parametrize("factor", [1.0, 0.37])
def test_loss_and_gradients_match_the_whole_logits(accelerator, case, factor):
    got = outcome(ops.linear_cross_entropy, inputs(accelerator.device, **case), factor)
    torch.testing.assert_close(got, outcome(reference.linear_cross_entropy, inputs(**case)))


def test_head_without_bias_is_the_loss_of_its_own_logits():
    hidden, _, _, targets = inputs()
    head = ops.VocabularyHead(WIDTH, VOCABULARY, bias=False)
    torch.testing.assert_close(
        head(hidden, targets), torch.nn.functional.cross_entropy(head(hidden), targets)
    )


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("half_weights", [False, True])
def test_half_precision_stays_near_fp32(accelerator, precision, dtype, half_weights):
    if precision not in accelerator.capabilities.dtypes:
        pytest.skip(f"no {precision} on this device")
    arguments = inputs(accelerator.device, dtype=dtype if half_weights else torch.float32)
    with accelerator.autocast("fp32" if half_weights else precision):
        got = outcome(ops.linear_cross_entropy, arguments, 1024.0)
    assert [tensor.dtype for tensor in got] == [torch.float32, *[arguments[0].dtype] * 3]
    expected = outcome(reference.linear_cross_entropy, inputs())
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=0.02, atol=torch.finfo(dtype).eps * 2)


def test_loss_scale_rescues_gradients_that_fp16_would_flush_to_zero():
    hidden, bias = torch.zeros(1, 1), torch.tensor([0.0, -20.0], requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = ops.linear_cross_entropy(hidden, torch.ones(2, 1), bias, torch.tensor([0]))
    (loss * 2**15).backward()
    assert bias.grad[1].item() / 2**15 == pytest.approx(2.061e-9, rel=0.01)


def test_second_backward_pass_adds_the_same_gradient():
    arguments = inputs()
    loss = ops.linear_cross_entropy(*arguments) * 3
    loss.backward(retain_graph=True)
    once = arguments[1].grad.clone()
    loss.backward()
    torch.testing.assert_close(arguments[1].grad, 2 * once)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes, self.operators = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator)
        self.shapes.update(tuple(leaf.shape) for leaf in tree_leaves(result) if torch.is_tensor(leaf))
        return result


def test_full_logits_never_exist_and_a_device_is_never_read(accelerator):
    arguments = inputs(accelerator.device, rows=200)
    with Watch() as watch:
        ops.linear_cross_entropy(*arguments).backward()
    assert (8, VOCABULARY) in watch.shapes
    assert max(torch.Size(shape).numel() for shape in watch.shapes) == 200 * WIDTH
    if accelerator.device.type != "cpu":
        assert torch.ops.aten._local_scalar_dense.default not in watch.operators


def test_evaluation_computes_no_gradient():
    arguments = inputs()
    with torch.no_grad(), Watch() as watch:
        loss = ops.linear_cross_entropy(*arguments)
    assert (VOCABULARY, WIDTH) not in watch.shapes
    torch.testing.assert_close(loss, reference.linear_cross_entropy(*arguments))


@pytest.mark.parametrize("target", [VOCABULARY, -1])
def test_target_outside_the_vocabulary_is_an_error(target):
    arguments = inputs()
    arguments[3][1] = target
    with pytest.raises(RuntimeError, match="out of bounds"):
        ops.linear_cross_entropy(*arguments)


def test_unflattened_batch_is_refused():
    hidden, weight, bias, targets = inputs()
    with pytest.raises(ModelError, match="Flatten"):
        ops.linear_cross_entropy(hidden[None], weight, bias, targets[None])
