"""Sees each call and operator of a rehearsed script, and hands it to the parts that look for faults."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from accel.backends.base import Accelerator
from accel.backends.redirect import Redirection
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.rank import BackwardPass, Watcher
from accel.rehearsal.watching.collectives import note_collective
from accel.rehearsal.watching.draws import Draws, is_draw
from accel.rehearsal.watching.frames import Args, Kwargs, direct_caller, unobserved
from accel.rehearsal.watching.imports import CudaImports
from accel.rehearsal.watching.overflow import OverflowWatch
from accel.rehearsal.watching.repairs import Repairs
from accel.rehearsal.watching.values import Tracer
from accel.rehearsal.watching.waits import HostWaits
from accel.simulators import rules, startup
from accel.simulators.callers import callers, is_users
from accel.simulators.operators import tensors_in

_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_MATH_ATTENTION = (
    "Attention falls to the math kernel, which holds every score in memory. The fused kernels want 4-D "
    "inputs of one half-precision dtype, heads whose width divides by 8, and is_causal or a boolean mask."
)


class PortingWatcher(Watcher):
    def __init__(self, journal: JournalWriter, hw: Accelerator, options: Mapping[str, Any]) -> None:
        super().__init__(journal, hw, options)
        capabilities = hw.capabilities
        self._on_card = hw.device_type != "cpu"
        # A stand-in does not choose kernels as the vendor does.
        self._knows_kernels = capabilities.simulated and "stand-in" not in str(capabilities.simulation)
        self._tracer = Tracer(journal, self._on_forward)
        self._repairs = Repairs(journal, hw)
        self.draws = Draws(hw, self._repairs.note)
        self._overflow = OverflowWatch(journal, capabilities.overflow == "saturate")
        self._waits = HostWaits(journal, hw, self._tracer.modules) if self._on_card else None
        self._peak, self._used_device, self._awaits_update = 0, False, False
        self._scalers: list[torch.amp.GradScaler] = []
        self._redirected: set[object] = set()
        # Beneath the redirection's own mode, which must see the script as its caller.
        self._calls = _Calls(self).__enter__()

    def start(self, redirection: Redirection) -> None:
        redirection._listen(self._on_redirected)
        rules.listener = self._repairs.note
        warnings.simplefilter("ignore", rules.RuleWarning)
        if self._knows_kernels:
            startup.driver(self.hw.name).watch_host_fallbacks(self._on_host_fallback)
        CudaImports(self.journal, self.hw).install()
        self._tracer.watch_modules()
        self._watch_scalers()
        self._run_compiled_code_eagerly()
        _Operators(self).__enter__()

    def run_backward(self, backward: BackwardPass) -> object:
        if not backward.is_nested:
            self._tracer.note_loss(backward.roots)
            # A trainer or an engine may scale the loss without a GradScaler.
            by_library = [is_users(place.file) for place in callers()] != [True]
            self._overflow.is_scaled = by_library or any(each.is_enabled() for each in self._scalers)
        self._overflow.in_backward = True
        self._on_forward()
        try:
            # torch turns a mode off inside the call that it handles, and a recomputed forward pass needs it.
            with self._calls:
                return backward.run()
        finally:
            self._overflow.in_backward, self._awaits_update = backward.is_nested, True

    def before_step(self, optimizer: Optimizer) -> None:
        self._tracer.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._tracer.after_step(optimizer)
        self.after_manual_step()

    def after_manual_step(self) -> None:
        self._tracer.step += 1
        self._awaits_update = False
        if self._waits:
            self._waits.end_step()
        self._note_memory()

    def finish(self) -> None:
        if self._waits:
            self._waits.report()
        self._note_memory()

    def run_call(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        name = getattr(function, "__name__", "")
        # A backward pass that has failed halfway cannot be repeated.
        if name in ("backward", "grad", "__get__", "__set__") or self.journal.is_forked:
            return function(*args, **kwargs)
        if function is Tensor.__repr__ and self._waits:
            self._waits.check("__repr__", args, kwargs)
        result = self._repairs.call(function, (args, kwargs))
        if isinstance(result, (Tensor, tuple)) or name == "__setitem__":
            caller = direct_caller()
            if is_users(caller.f_code.co_filename):
                self._check_widening(name, (*args, *kwargs.values()), result)
                self._tracer.note_call(name, caller, (args, kwargs), result)
        return result

    def run_operator(self, operator: OpOverload, args: Args, kwargs: Kwargs) -> object:
        name = operator.overloadpacket.__name__
        if operator.namespace in _COLLECTIVES:
            note_collective(self.journal, operator, args, kwargs)
            return operator(*args, **kwargs)
        if is_draw(operator):
            return self.draws.run(operator, args, kwargs)
        if name in _UNINITIALISED:
            return _zeroed(operator(*args, **kwargs))
        if self._waits:
            self._waits.check(name, args, kwargs)
        may_overflow = self._overflow.is_at_risk(operator, (args, kwargs))
        result = operator(*args, **kwargs)
        if may_overflow:
            self._overflow.check(operator, result)
        for tensor in tensors_in(result)[:1]:
            self._note_result(name, tensor)
        return result

    def _note_result(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype in _HALVES:
            self._tracer.note_precision(_HALVES[tensor.dtype])
        if tensor.device.type != self.hw.device_type:
            return
        if not self._used_device:
            self._used_device = True
            self.journal.write("device used")
        if name == "_safe_softmax" and self._knows_kernels:
            self.journal.report("slow", "math-attention", _MATH_ATTENTION)
        elif name in ("convolution", "mm", "addmm", "bmm") and self._rounds_to_tf32(name):
            self._tracer.note_precision("tf32")

    def _rounds_to_tf32(self, name: str) -> bool:
        capabilities = self.hw.capabilities
        if capabilities.simulated or not self._on_card:
            return False
        try:
            # Both vendors round a convolution's inputs by default.
            return name == "convolution" or torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:  # The script has set it through torch's newer switches.
            return True

    def _check_widening(self, name: str, given: Args, result: object) -> None:
        asked = name == "double" or any(each is torch.float64 for each in given)
        if asked and getattr(result, "dtype", None) is torch.float32 and name in ("double", "to", "type"):
            message = "This card has no float64, so the cast gives float32. Compute this part on the host."
            self.journal.report("warning", "float64", message)

    def _on_forward(self) -> None:
        if self._waits and torch.is_grad_enabled():
            self._waits.in_step = True
            if self._awaits_update and self._overflow.is_scaled and not self._overflow.in_backward:
                # The scaler may have skipped the optimizer's step, so those waits came after it.
                self._waits.forget_pending()
                self._awaits_update = False

    def _on_redirected(self, what: str) -> None:
        places = callers()
        if len(places) == 1 and is_users(places[0].file) and (what, places[0]) not in self._redirected:
            self._redirected.add((what, places[0]))
            self.journal.write("redirected", what=what, place=places[0])

    def _on_host_fallback(self, operator: str) -> None:
        message = (
            f"The card has no kernel for {operator}, so each call copies its tensors to the host and back. "
            "Build it from other operators, or keep it out of the training step."
        )
        self.journal.report("slow", "host-fallback", message)

    def _note_memory(self) -> None:
        if self._on_card and self._used_device:
            # The script may reset the device's own figure.
            self._peak = max(self._peak, self.hw.max_memory_allocated())
            self.journal.write("memory", peak=self._peak)

    def _watch_scalers(self) -> None:
        # Only __new__ is left to patch: a vendor's subclass overrides every other method.
        def made(kind: type[torch.amp.GradScaler], *args: object, **kwargs: object) -> torch.amp.GradScaler:
            self._scalers.append(object.__new__(kind))
            return self._scalers[-1]

        torch.amp.GradScaler.__new__ = staticmethod(made)  # type: ignore[method-assign, assignment]

    def _run_compiled_code_eagerly(self) -> None:
        @wraps(torch.compile)
        def uncompiled(model: Any = None, **options: Any) -> Any:
            if self._on_card and is_users(direct_caller().f_code.co_filename):
                self.journal.report("not-simulated", "compile", "What torch.compile is given ran eagerly.")
            # A module still gets torch's wrapper, whose `_orig_mod` scripts use.
            is_module = isinstance(model, torch.nn.Module)
            return torch.compiler.disable(model) if is_module else compile_model(model, **options)

        # The environment has switched the compiler off.
        compile_model, torch.compile = torch.compile, uncompiled


def _zeroed(tensor: Tensor) -> Tensor:
    """Zero the result of `empty`, whose contents would differ between runs."""
    with unobserved():
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized):
            tensor.zero_()
    return tensor


class _Calls(TorchFunctionMode):
    """Calls as the script writes them, which are the same on every backend."""

    def __init__(self, watcher: PortingWatcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        return self._watcher.run_call(func, args, kwargs or {})


class _Operators(TorchDispatchMode):
    """The operators that those calls come down to, in the backward pass too."""

    supports_higher_order_operators = True

    def __init__(self, watcher: PortingWatcher) -> None:
        super().__init__()
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type[Tensor]], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func.__name__ == "run_dtensor_rng_op":
            # On CUDA a distributed tensor wraps its draw, after two offsets for the device's generator.
            func, args = args[2], args[3:]
        is_real = isinstance(func, OpOverload) and torch._C._get_dispatch_mode(_FAKE_MODE) is None
        if not is_real or self._watcher.journal.is_forked:
            return func(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # A distributed tensor first turns the operator into plain ones, which come back here.
            if is_draw(func):
                self._watcher.draws.expect_local_draw()
                if (
                    func._schema.is_mutable
                    and hasattr(args[0], "_local_tensor")
                    and len(tensors_in(args)) == 1
                ):
                    # Fill the local shard directly: DTensor cannot read the stand-in's generator state.
                    self.__torch_dispatch__(func, (), (args[0]._local_tensor, *args[1:]), kwargs)
                    return args[0]
            return NotImplemented
        with torch._C.DisableTorchFunction():
            return self._watcher.run_operator(func, args, kwargs or {})
