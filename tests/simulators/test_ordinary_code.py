"""Correct torch code gives the host's results on the simulated card."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("error::accel.backends.sim_npu.RuleWarning")


def write_through_views(x):
    x[1:, ::2] *= 3
    x.t()[0].zero_()
    x[x > 1] = 7
    x[[0, 2], [1, 1]] = -1.0
    x[0, 0] = 5
    x.view(-1)[3:5].copy_(torch.tensor([8.0, 9.0]))
    return x


def change_shape_in_place(x):
    earlier = x[0]
    x.t_().unsqueeze_(0).squeeze_().t_()
    x.resize_(5, 4)[3:].fill_(2)
    earlier.add_(1)
    return x


def assign_data(x):
    parameter = nn.Parameter(x.new_zeros(2))
    parameter.data = x
    x += 1
    return parameter.detach(), x.new_empty(0).set_(x.untyped_storage(), 2, (3,), (2,))


def foreach(x):
    parts = list(x.clone())
    torch._foreach_add_(parts, list(x), alpha=2)
    torch._foreach_mul_(parts, x[0, 0])
    return parts, torch._foreach_norm(parts)


def second_derivative(x):
    x.requires_grad_()
    (slope,) = torch.autograd.grad((x @ x.t()).tanh().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


OPERATIONS = {
    "numbers": lambda x: (x + 1, 2 - x, x % 2, x // 2, 2**x, x.long() & 1, torch.where(x > 0, x, 0.5)),
    "host scalar": lambda x: x * torch.tensor(2.0),
    "factories": lambda x: (
        torch.arange(3, device=x.device),
        torch.eye(2, device=x.device),
        torch.tensor([[1, 2]], device=x.device),
        torch.full_like(x, 3),
        torch.zeros_like(torch.empty(2, device="meta"), device=x.device),
        torch.linspace(0, 1, 3, device=x.device),
        x.new_tensor([1.5]),
    ),
    "indexing": lambda x: (x[1], x[:, None, -1], x[x > 0], x[torch.tensor([2, 0])], x[[1, 1]], x.nonzero()),
    "several results": lambda x: (*x.sort(), *x.topk(2), *x.max(1), *x.split(2), x.unique()),
    "out": lambda x: (torch.mm(x, x.t(), out=x.new_empty(0)), torch.cat([x, x], out=x.new_empty(0))),
    "complex": lambda x: (torch.fft.rfft(x).conj() * 2, torch.fft.rfft(x).conj().imag + 1),
    "reinterpreted": lambda x: (x.view(torch.int32) + 1, x.unfold(1, 2, 1), x.expand(2, 3, 4).reshape(-1)),
    "linear algebra": lambda x: (torch.linalg.inv(x @ x.t()), torch.einsum("ij,kj->ik", x, x)),
    "empty": lambda x: (x[:0].sum(), x[:0] @ x.t()),
    "writes through views": write_through_views,
    "shape in place": change_shape_in_place,
    "data": assign_data,
    "foreach": foreach,
    "second derivative": second_derivative,
    "zero derivative": lambda x: torch.autograd.grad(x.requires_grad_().sgn().sum(), x)[0] + 1,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_equal_the_hosts(hw, name):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    result = OPERATIONS[name](x.to(hw.device))
    torch.testing.assert_close(result, OPERATIONS[name](x), check_device=False, rtol=0, atol=0)
    assert {leaf.device for leaf in torch.utils._pytree.tree_leaves(result)} == {hw.device}


MODULES = {
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.Mish()),
    "lstm": lambda: nn.LSTM(8, 4, 2, bidirectional=True),
    "gru": lambda: nn.GRU(8, 4),
    "norms": lambda: nn.Sequential(nn.RMSNorm(8), nn.GroupNorm(1, 5), nn.SiLU(), nn.Linear(8, 3)),
}


def train(module, device, steps=3, **options):
    module = copy.deepcopy(module).to(device)
    optimizer = torch.optim.AdamW(module.parameters(), eps=1e-4, **options)
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(1)).to(device)
    for _ in range(steps):
        out = module(x)
        (out[0] if isinstance(out, tuple) else out).sin().mean().backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return module.state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in MODULES), ("norms", {"fused": True}), ("norms", {"foreach": False})],
)
def test_modules_train_to_the_hosts_weights(hw, name, options):
    torch.manual_seed(0)
    module = MODULES[name]()
    expected = train(module, "cpu", **options)
    torch.testing.assert_close(train(module, hw.device, **options), expected, check_device=False)


def test_an_encoder_takes_padding_in_evaluation(hw):
    encoder = nn.TransformerEncoder(MODULES["transformer"](), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        result = encoder.to(hw.device)(x.to(hw.device), src_key_padding_mask=padding.to(hw.device))
    torch.testing.assert_close(result.cpu()[~padding], expected[~padding])


def test_training_works_from_another_thread(hw):
    x = torch.ones(2, device=hw.device, requires_grad=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (x * 3).sum().backward()).result()
    assert x.grad.tolist() == [3, 3]


def test_moving_a_module_keeps_its_parameters_and_their_ties(hw):
    module = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    weight = module[1].weight = module[0].weight
    for move, device in (
        (getattr(module, hw.device_type), hw.device),
        (module.half, hw.device),
        (module.cpu, torch.device("cpu")),
    ):
        move()
        assert module[0].weight is module[1].weight is weight
        assert type(weight) is nn.Parameter and weight.device == device


def test_a_copy_across_devices_shares_no_memory(hw):
    host = torch.zeros(2)
    device = host.to(hw.device, non_blocking=True)
    host += 1
    device.to("cpu", non_blocking=True).add_(5)
    assert device.tolist() == [0, 0]
    assert repr(device + 0.5) == f"tensor([0.5000, 0.5000], device='{hw.device}')"
    assert f"{device[0]:.1f}" == "0.0"


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_duplicates_are_on_the_device_and_keep_their_views(hw, duplicate):
    original = torch.arange(4.0, device=hw.device)
    whole, part = duplicate([original, original[2:]])
    part += 10
    assert (whole.device, whole.tolist(), original.tolist()) == (hw.device, [0, 1, 12, 13], [0, 1, 2, 3])


def test_files_load_on_either_device(hw):
    x = torch.arange(3.0, device=hw.device)
    assert saved_and_loaded(x, map_location="cpu").numpy().tolist() == [0, 1, 2]
    assert saved_and_loaded(x.cpu(), map_location=hw.device).equal(x)
    assert pickle.loads(pickle.dumps(x)).equal(x)
    assert load(save({"x": x}))["x"].equal(x.cpu())


def test_the_card_has_its_own_generator(hw):
    hw.manual_seed(3)
    state, drawn = hw.get_rng_state(), torch.rand(4, device=hw.device)
    assert torch.get_rng_state().equal(torch.Generator().manual_seed(3).get_state())
    assert not torch.rand(4, device=hw.device).equal(drawn)
    hw.set_rng_state(state)
    assert torch.rand(4, device=hw.device).equal(drawn)
    generator = torch.Generator(hw.device).manual_seed(3)
    assert isinstance(generator, torch.Generator) and generator.device == hw.device
    assert torch.rand(4, device=hw.device, generator=generator).equal(drawn)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_dropout_and_autocast(hw, reentrant):
    def block(x):
        return hw.attention(F.dropout(x @ x, 0.5), x, x, dropout=0.3)

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        hw.manual_seed(0)
        x = torch.randn(1, 2, 4, 4, device=hw.device, requires_grad=True)
        with hw.autocast("bf16"):
            out = run(x)
        out.float().square().sum().backward()
        gradients.append(x.grad)
    assert gradients[0].equal(gradients[1])


def test_saving_activations_on_the_host_frees_the_card(hw):
    x = torch.ones(1000, device=hw.device, requires_grad=True)
    before = hw.memory_allocated()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * 2).sin().sum()
    assert hw.memory_allocated() - before <= 512  # The smallest block.
    loss.backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * torch.full((1000,), 2.0).cos())


def test_a_loader_may_pin_memory(hw):
    rows = [batch.to(hw.device).tolist() for batch in DataLoader(range(4), batch_size=2, pin_memory=True)]
    assert rows == [[0, 1], [2, 3]]


def test_torchs_device_neutral_functions_answer(hw):
    x = torch.ones(5, device=torch.accelerator.current_accelerator())
    torch.accelerator.synchronize()
    assert x.device == hw.device and torch.accelerator.memory_allocated() == hw.memory_allocated() > 0


def test_a_default_device_applies(hw):
    with hw.device:
        assert nn.Linear(2, 2)(torch.ones(2)).device == hw.device


def test_autocast_belongs_to_one_device(hw):
    x = torch.ones(2, 2, device=hw.device)
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32
    with hw.autocast("fp16"):
        half = x @ x
        assert [half.dtype, half.softmax(0).dtype, (x.cpu() @ x.cpu()).dtype] == [
            torch.float16,
            *[x.dtype] * 2,
        ]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_transformers_models_train_and_generate(hw, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    sizes |= {"num_key_value_heads": 1} if family == "mixtral" else {}
    config = transformers.AutoConfig.for_model(
        family, **sizes, intermediate_size=16, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    results = []
    for device in ("cpu", hw.device):
        ids = torch.tensor([[0, 5, 7], [3, 1, 4]], device=device)
        model.to(device).zero_grad()
        loss = model(ids, attention_mask=ids != 0, labels=ids).loss
        loss.backward()
        text = model.generate(ids, attention_mask=ids != 0, max_new_tokens=3, pad_token_id=0)
        results.append((loss, model.get_input_embeddings().weight.grad.clone(), text))
    torch.testing.assert_close(*results, check_device=False)


def test_compile_traces_and_gives_the_eager_result(hw):
    def function(x, weight):
        hidden = (x @ weight).tanh()
        torch._dynamo.graph_break()
        return hidden.square().sum() * (2 if torch.compiler.is_compiling() else 1)

    x, weight = (
        torch.ones(2, 3, device=hw.device),
        torch.full((3, 3), 0.1, device=hw.device, requires_grad=True),
    )
    compiled, eager = (
        torch.autograd.grad(each(x, weight), weight)[0] for each in (torch.compile(function), function)
    )
    torch.testing.assert_close(compiled, 2 * eager)


def test_a_loss_scale_beyond_fp16_scales_a_half_tensor(hw):
    small = torch.full((2,), 2.0**-10, dtype=torch.float16, device=hw.device)
    scaled = [torch.tensor(2.0**17) * small, torch.zeros_like(small).add_(small, alpha=2.0**17)]
    assert [(each.dtype, each.tolist()) for each in scaled] == [(torch.float16, [128, 128])] * 2
