"""Small uses of a device. Two backends that claim to be the same card must give the same outcome for each."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._pytree import tree_leaves

import accel

TWO, PAIR, INDEX = torch.tensor(2.0), torch.ones(2), torch.tensor([0])
# Each takes a float32 device tensor of two elements.
MIXED_DEVICES = {
    "add a host number": lambda x: x + TWO,
    "add to a host number": lambda x: TWO + x,
    "add in place to a host number": lambda x: TWO.clone().add_(x.sum()),
    "add a host vector": lambda x: x + PAIR,
    "divide in place": lambda x: x.div_(TWO),
    "compare": lambda x: x < TWO,
    "power": lambda x: x**TWO,
    "maximum": lambda x: torch.maximum(x, TWO),
    "where": lambda x: torch.where(x > 0, x, TWO),
    "where with a host mask": lambda x: torch.where(PAIR > 0, x, x),
    "masked_fill with a host value": lambda x: x.masked_fill(x > 0, TWO),
    "masked_fill with a host mask": lambda x: x.masked_fill(PAIR > 0, 1),
    "fill": lambda x: x.fill_(TWO),
    "lerp": lambda x: torch.lerp(x, x * 2, TWO),
    "stack": lambda x: torch.stack([x.sum(), TWO]),
    "cat": lambda x: torch.cat([x, PAIR]),
    "dot": lambda x: x @ PAIR,
    "linear": lambda x: F.linear(x[None], torch.ones(2, 2)),
    "index": lambda x: x[INDEX],
    "index a host tensor": lambda x: PAIR[x.long() * 0],
    "index_put": lambda x: x.index_put((INDEX,), x[:1]),
    "index_put with host values": lambda x: x.index_put((x.long() * 0,), PAIR),
    "gather": lambda x: x.gather(0, INDEX),
    "index_select": lambda x: x.index_select(0, INDEX),
    "embedding": lambda x: F.embedding(INDEX, x[None]),
    "cross_entropy": lambda x: F.cross_entropy(x[None], INDEX),
    "layer_norm": lambda x: F.layer_norm(x, (2,), PAIR),
    "foreach with a host number": lambda x: torch._foreach_div([x], TWO),
    "foreach with a host vector": lambda x: torch._foreach_add([x], [PAIR]),
    "copy": lambda x: x.copy_(PAIR),
    "host generator": lambda x: x.normal_(generator=torch.Generator()).shape,
}
DTYPES = {
    "double": lambda x: x.double(),
    "complex table": lambda x: x.cpu().to(torch.complex64).to(x.device)[x.long() * 0],
    "integer histogram": lambda x: torch.histc(x.int(), 4, 0, 4),
    "integer matmul": lambda x: x.long()[None] @ x.long()[:, None],
    "half softmax to float": lambda x: x.half().softmax(0, dtype=torch.float32),
    "mixed matmul": lambda x: x.half()[None] @ x[:, None],
    "remainder": lambda x: x % 2,
}
UNDER_AUTOCAST = {
    "matmul": lambda x: x[None] @ x[:, None],
    "softmax": lambda x: x.half().softmax(0),
    "sum": lambda x: x.half().sum(),
    "exp": lambda x: x.half().exp(),
    "gelu": lambda x: F.gelu(x.half()),
    "layer_norm": lambda x: F.layer_norm(x.half(), (2,)),
    "cross_entropy": lambda x: F.cross_entropy(x.half()[None], x.long()[:1] * 0),
    "addcmul": lambda x: torch.addcmul(x, x.half(), x.half()),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x / 4, x / 4),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.repeat(1, 1, 2, 4)] * 3),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(function, *shapes, dtype=torch.float32):
    def case(x):
        inputs = [
            noise(*shape, seed=seed).to(x.device, dtype).requires_grad_() for seed, shape in enumerate(shapes)
        ]
        out = function(*inputs)
        return out, torch.autograd.grad(out.sin().sum(), inputs)

    return case


def trained(build, shape=(4, 2, 6, 6)):
    def case(x):
        torch.manual_seed(0)
        module = build().to(x.device)
        out = module(noise(*shape).to(x.device))
        (out[0] if isinstance(out, tuple) else out).sin().sum().backward()
        return [parameter.grad for parameter in module.parameters()], list(module.buffers())

    return case


MODULES = {
    "convolution": trained(lambda: nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3))),
    "lstm": trained(lambda: nn.LSTM(6, 4), (3, 2, 6)),
    "rms_norm": trained(lambda: nn.RMSNorm(6)),
}
QKV = (2, 4, 8, 16), (2, 4, 8, 16), (2, 4, 8, 16)


def cuda_cases():
    def attend(kernel, mask=None, **options):
        def function(q, k, v, *bias):
            with sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(q, k, v, *bias or [mask], **options)

        return function

    def choice(dtype, masked):
        def case(x):
            q = x.new_ones(2, 4, 64, 64, dtype=dtype)
            return torch._fused_sdp_choice(q, q, q, q[0, 0].bool() if masked else None, 0.0, not masked)

        return case

    def allocator(x):
        before = torch.cuda.memory_allocated()
        kept = [x.new_ones(size) + 1 for size in (1, 1000, 300_000, 3_000_000)]
        return torch.cuda.memory_allocated() - before, len(kept)

    kernels = {
        name: getattr(SDPBackend, f"{name.upper()}_ATTENTION") for name in ("flash", "efficient", "cudnn")
    }
    half = {"dtype": torch.float16}
    return {
        **{
            name: with_gradients(attend(each, is_causal=True), *QKV, **half) for name, each in kernels.items()
        },
        "flash in fp32": with_gradients(attend(kernels["flash"]), *QKV),
        "efficient with a bias": with_gradients(attend(kernels["efficient"]), *QKV, (2, 4, 8, 8)),
        "shared key heads": with_gradients(
            attend(kernels["flash"], enable_gqa=True), QKV[0], (2, 2, 8, 16), (2, 2, 8, 16), **half
        ),
        "cached keys": with_gradients(
            attend(kernels["flash"], causal_lower_right(3, 8)), (2, 4, 3, 16), *QKV[1:], **half
        ),
        **{
            f"choice for {dtype}, masked {masked}": choice(dtype, masked)
            for dtype in (torch.float32, torch.float16, torch.bfloat16)
            for masked in (False, True)
        },
        "integer softmax": lambda x: x.long().softmax(0),
        "allocator": allocator,
        "pinned": lambda x: (PAIR.pin_memory().is_pinned(), PAIR.is_pinned()),
    }


def npu_cases():
    import torch_npu

    def attend(layout="BNSD", mask=None, **options):
        def function(q, k, v):
            hidden = None if mask is None else mask.to(q.device)
            return torch_npu.npu_fusion_attention(q, k, v, 4, layout, atten_mask=hidden, **options)[0]

        return function

    def optimized(build, steps=3, scaled=False, clear=lambda optimizer: optimizer.zero_grad()):
        def case(x):
            weight, scaler = nn.Parameter(x), torch_npu.npu.amp.GradScaler(2.0**17, enabled=scaled)
            optimizer = build([weight])
            for _ in range(steps):
                scaler.scale(weight.half().float().sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                clear(optimizer)
            return weight, scaler.state_dict()

        return case

    def divided(x):
        weight = nn.Parameter(x)
        optimizer, weight.grad = torch.optim.AdamW([weight], 0.1, eps=1, fused=True), x.clone()
        optimizer.grad_scale = x.sum()
        optimizer.step()
        return weight

    causal = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    fused = torch_npu.optim
    return {
        "card": lambda x: (
            torch.npu.get_device_name(),
            torch.npu.is_bf16_supported(),
            torch.npu.device_count(),
        ),
        "amp": lambda x: (torch.npu.utils.is_support_inf_nan(), str(torch.npu.get_amp_supported_dtype())),
        "overflow": lambda x: (x * 40000).half(),
        "overflow flag": lambda x: torch.npu.get_npu_overflow_flag(),
        "attention": with_gradients(attend(scale=0.25), *QKV),
        "attention BSH": with_gradients(attend("BSH", scale=0.25), (2, 8, 64), (2, 8, 32), (2, 8, 32)),
        "attention causal": with_gradients(
            attend(mask=causal, sparse_mode=3, scale=0.25), (2, 4, 3, 16), *QKV[1:]
        ),
        "attention mask": with_gradients(attend(mask=causal[:8, :8], scale=0.25), *QKV),
        "attention additive mask": with_gradients(attend(mask=torch.zeros(8, 8)), *QKV),
        "torch's attention": with_gradients(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *QKV
        ),
        "npu_rms_norm": with_gradients(lambda *parts: torch_npu.npu_rms_norm(*parts)[0], (3, 8), (8,)),
        "npu_swiglu": with_gradients(torch_npu.npu_swiglu, (3, 8)),
        "npu_rotary_mul": with_gradients(torch_npu.npu_rotary_mul, QKV[0], (1, 1, 8, 16), (1, 1, 8, 16)),
        "NpuFusedAdam": optimized(lambda weights: fused.NpuFusedAdam(weights, 0.1, weight_decay=0.1)),
        "NpuFusedAdamW": optimized(lambda weights: fused.NpuFusedAdamW(weights, 0.1)),
        "NpuFusedAdamW, cleared": optimized(fused.NpuFusedAdamW, clear=lambda each: each.zero_grad(True)),
        "scaler": optimized(lambda weights: torch.optim.SGD(weights, 0.1), scaled=True),
        "scaler and torch's fused AdamW": optimized(
            lambda each: torch.optim.AdamW(each, fused=True), scaled=True
        ),
        "fused AdamW with a divisor": divided,
    }


def outcome(case, device):
    """ "refused", or the plain values with each tensor's dtype and kind of device."""
    try:
        results = tree_leaves(case(torch.tensor([1.0, 3.0]).to(device)))
        return [
            (str(each.dtype), each.device.type, each.detach().cpu())
            if isinstance(each, torch.Tensor)
            else each
            for each in results
        ]
    except Exception as error:
        return f"not simulated: {error}" if "not-simulated" in str(error) else "refused"


def observe():
    hw = accel.get_accelerator()
    # Without TF32, so that a real card's convolution can be compared.
    hw.set_tf32(False)
    own = cuda_cases() if hw.device_type == "cuda" else npu_cases()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seen = {
            name: outcome(case, hw.device) for name, case in (MIXED_DEVICES | DTYPES | MODULES | own).items()
        }
        with hw.autocast("fp16"):
            return seen | {
                f"autocast {name}": outcome(case, hw.device) for name, case in UNDER_AUTOCAST.items()
            }


def differences(first, second):
    assert first.keys() == second.keys()
    return {name: (first[name], second[name]) for name in first if not _same(first[name], second[name])}


def _same(first, second):
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        tolerance = 2e-2 if first.dtype.itemsize == 2 else 1e-3
        return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_same, first, second))
    return type(first) is type(second) and first == second and not str(first).startswith("not simulated")
