"""Liger's real kernels through the real CUDA adapter, in Triton's interpreter."""

from importlib import import_module

import numpy
import pytest
import torch

from accel import ops
from accel.backends import selection
from accel.backends.cuda import CudaAccelerator
from accel.ops import reference
from accel.ops.dispatch import check_kernels


@pytest.fixture
def with_liger(cuda, monkeypatch):
    pytest.importorskip("liger_kernel")
    language, interpreter = import_module("triton.language"), import_module("triton.runtime.interpreter")
    convert = interpreter._implicit_cvt

    def as_on_a_card(argument):
        if type(argument) is not float:
            return convert(argument)
        handle = interpreter.TensorHandle(numpy.array([argument], numpy.float32), language.float32)
        return language.tensor(handle, language.float32)

    # The interpreter has no libdevice, and leaves a float argument a Python number.
    monkeypatch.setattr(import_module("liger_kernel.ops.rms_norm"), "rsqrt", lambda x: language.rsqrt(x))
    monkeypatch.setattr(interpreter, "_implicit_cvt", as_on_a_card)
    hw = CudaAccelerator()
    monkeypatch.setitem(selection._by_device_type, "cuda", hw)
    return hw


def test_liger_passes_its_checks_keeps_its_inputs_and_compiles_into_one_graph(with_liger):
    assert with_liger.capabilities.kernel_library == "Liger and torch"
    assert check_kernels(with_liger, [torch.float32]) == {}
    inputs = [
        torch.randn(shape).to(with_liger.device).requires_grad_() for shape in ((5, 24), (5, 24), (24,))
    ]

    def layer(module, gate, up, weight):
        return module.rms_norm(module.swiglu(gate, up), weight, 1e-5)

    def gradients(out):
        return torch.autograd.grad(out.sin().sum(), inputs, retain_graph=True)

    expected, out = gradients(layer(reference, *inputs)), layer(ops, *inputs)
    torch.testing.assert_close([gradients(out), gradients(out)], [expected] * 2, atol=1e-4, rtol=1e-4)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled = torch.compile(layer, fullgraph=True)(ops, *inputs)
        found = torch.autograd.grad(compiled.sin().sum(), inputs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    names = {f"accel::liger_{name}{way}" for name in ("rms_norm", "swiglu") for way in ("", "_backward")}
    assert names <= {event.name for event in profile.events()}
