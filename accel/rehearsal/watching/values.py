"""Writes the trace: the user's calls, each module's output and gradients, and each weight's update."""

import hashlib
import inspect
import linecache
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial, wraps
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.trace import INPUT, PRECISIONS, Summary, Value
from accel.rehearsal.watching.frames import Args, Kwargs, unobserved
from accel.rehearsal.watching.summaries import readable, summarise
from accel.simulators.callers import Place, is_users, place_of, users_place
from accel.simulators.operators import tensors_in

MAX_VALUES = 100_000
# Of one call or module in one step. A long evaluation would otherwise fill the trace.
_MAX_REPEATS = 64
# They move or label values and compute none, and some exist on only one backend.
_MOVES = {"to", "cpu", "cuda", "npu", "pin_memory", "detach", "contiguous", "requires_grad_", "__get__"}
# A script may wrap its model on one backend only, so these get no name.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "OptimizedModule", "DeepSpeedEngine"}


class Tracer:
    def __init__(self, journal: JournalWriter, on_forward: Callable[[], None]) -> None:
        """`on_forward` is called as an outermost module starts."""
        self.precision, self.step = PRECISIONS[0], 0
        # The names of the modules that are running, outermost first.
        self.modules: list[str] = []
        self._journal, self._on_forward = journal, on_forward
        self._count = 0
        self._repeats: Counter[tuple[str, str, int]] = Counter()
        self._names = WeakIdKeyDictionary()
        self._roots: Counter[str] = Counter()
        self._origins = WeakIdKeyDictionary()
        self._before_step: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._places: list[Place | None] = []

    def watch_modules(self) -> None:
        call, thread = nn.Module._call_impl, threading.get_ident()

        @wraps(call)
        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if type(module).__name__ in _WRAPPERS or threading.get_ident() != thread or not self._is_on():
                return call(module, *args, **kwargs)
            return self._run_module(partial(call, module), module, args, kwargs)

        nn.Module._call_impl = watched  # type: ignore[method-assign, assignment]

    def note_precision(self, precision: str) -> None:
        self.precision = max(self.precision, precision, key=PRECISIONS.index)

    def note_call(self, name: str, frame: FrameType, arguments: tuple[Args, Kwargs], result: object) -> None:
        """`frame` is the user's own, and has called this function of torch's."""
        with unobserved():
            outputs = tensors_in(arguments[0][0] if name == "__setitem__" else result)
            inputs = self._origins_of(arguments)
            if name in _MOVES:
                number = inputs[0] if inputs and name != "__get__" else None
            else:
                place = place_of(frame)
                text = "".join(linecache.getline(*place).partition("  #")[0].split())
                code = f"{os.path.basename(place.file)} {frame.f_code.co_name} {text} {name}"
                identity = f"{hashlib.blake2b(code.encode(), digest_size=6).hexdigest()} {self.modules[-1:]}"
                label = f"the result of {name.strip('_')}" + "".join(f" in {m}" for m in self.modules[-1:])
                number = self._note("call", identity, label, place, outputs, inputs=inputs)
            self._set_origin(outputs, number)

    def note_loss(self, losses: Sequence[object]) -> None:
        with unobserved():
            outputs = tensors_in(losses)
            self._note("loss", "", "the loss", users_place(), outputs, inputs=self._origins_of(outputs))

    def before_step(self, optimizer: Optimizer) -> None:
        with unobserved():
            kept = []
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                values = readable(weight)
                gradient = None if weight.grad is None else readable(weight.grad)
                if values is not None and gradient is not None and values.shape == gradient.shape:
                    kept.append((weight, values.clone(), gradient.abs()))
            self._before_step[id(optimizer)] = kept

    def after_step(self, optimizer: Optimizer) -> None:
        """Weight each change by its gradient, because Adam takes a full step where that is only noise."""
        with unobserved():
            kept, place = self._before_step.pop(id(optimizer), []), users_place()
            total = sum(float(gradient.double().square().sum()) for _, _, gradient in kept) ** 0.5
            names = {
                id(weight): f"{path}.{name}"
                for module, path in self._names.items()
                for name, weight in module._parameters.items()
            }
            for number, (weight, before, gradient) in enumerate(kept if 0 < total < torch.inf else []):
                if (after := readable(weight)) is not None:
                    share, kind = gradient / total, type(optimizer).__name__
                    noise = torch.finfo(weight.dtype).eps * float((before * share).norm())
                    name = names.get(id(weight), f"parameter {number}")
                    summary = summarise((after - before) * share, noise)
                    self._write("update", name, f"{kind}'s update of {name}", place, summary)

    def _is_on(self) -> bool:
        return self._count < MAX_VALUES and not (self._journal.is_forked or torch._C._is_tracing())

    def _run_module(
        self, call: Callable[..., object], module: nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        name = self._name_of(module)
        if not self.modules:
            self._on_forward()
            self._note_input(name, tensors_in((args, kwargs)))
        first = self._count
        code = _code_of(module)
        is_own = code is not None and is_users(code.co_filename)
        place = Place(code.co_filename, code.co_firstlineno) if code and is_own else users_place()
        label = name if name == type(module).__name__ else f"{name} ({type(module).__name__})"
        inputs = self._origins_of((args, kwargs))
        args, kwargs = self._with_hooks(module, args, kwargs, name, label, place)
        self.modules.append(name)
        self._places.append(place)
        try:
            result = call(*args, **kwargs)
        finally:
            self.modules.pop()
            self._places.pop()
        with unobserved():
            outputs = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
            facts = {"inputs": self._origins_of(outputs) + inputs, "depth": len(self.modules)}
            number = self._note(
                "output", name, f"the output of {label}", place, outputs, first_inside=first, **facts
            )
            self._set_origin(outputs, number)
            for output in (output for output in outputs[:1] if output.grad_fn is not None):
                # A fault in this gradient lies in the enclosing module, so that is the place to report.
                around = "".join(f" inside {outer}" for outer in self.modules[-1:])
                where = self._places[-1] if self._places else users_place()
                what = f"the gradient{around} that reaches the output of {name}"
                output.register_hook(_GradientHook(self, "gradient", f"after {name}", what, where))
            for own_name, weight in module._parameters.items():
                if weight is not None and weight.requires_grad and not _GradientHook.is_on(weight):
                    what = f"the gradient of {own_name} in {label}"
                    weight.register_hook(
                        _GradientHook(self, "weight gradient", f"{name}.{own_name}", what, place)
                    )
        return result

    def _note_input(self, name: str, tensors: list[Tensor]) -> None:
        with unobserved():
            for number, tensor in enumerate(tensors[:4]):
                origins = self._origins_of(tensor)
                self._note(
                    "call",
                    f"{INPUT}{name} {number}",
                    f"{INPUT}{name}",
                    users_place(),
                    [tensor],
                    inputs=origins,
                )

    def _with_hooks(
        self, module: nn.Module, args: Args, kwargs: Kwargs, name: str, label: str, place: Place | None
    ) -> tuple[Args, Kwargs]:
        """The module gets views of its inputs, whose gradients come from this module alone."""
        views: dict[int, Tensor] = {}

        def viewed(value: object) -> object:
            if type(value) is not Tensor or value.grad_fn is None or vars(value):
                return value
            if id(value) not in views and value.layout == torch.strided and not value.is_nested:
                views[id(value)] = view = value.view_as(value)
                what = f"the gradient that {label} passes back"
                view.register_hook(
                    _GradientHook(self, "gradient", f"before {name} {len(views)}", what, place)
                )
                self._set_origin([view], self._origins.get(value) if self._origins_of(value) else None)
            return views.get(id(value), value)

        # A view cannot be detached in place, and changing one in place loses its hook.
        detaches = "detach_" in getattr(_code_of(module), "co_names", ())
        if not torch.is_grad_enabled() or detaches or getattr(module, "inplace", False) is True:
            return args, kwargs
        with torch._C.DisableTorchFunction():
            return tuple(map(viewed, args)), {key: viewed(value) for key, value in kwargs.items()}

    def _name_of(self, module: nn.Module) -> str:
        if module not in self._names:
            root = type(module).__name__
            if not self.modules:
                self._roots[root] += 1
                root += f"#{self._roots[root]}" if self._roots[root] > 1 else ""
            for path, part in module.named_modules(prefix=".".join([*self.modules[-1:], root])):
                if part not in self._names:
                    self._names[part] = path
        return self._names[module]

    def _origins_of(self, value: object) -> list[int]:
        # Parameters are left out, because torch cannot swap a tensor that has a weak reference.
        plain = (tensor for tensor in tensors_in(value) if type(tensor) is Tensor)
        return [self._origins[tensor] for tensor in plain if tensor in self._origins][:8]

    def _set_origin(self, tensors: list[Tensor], number: int | None) -> None:
        for tensor in tensors if number is not None else ():
            if type(tensor) is Tensor:
                self._origins[tensor] = number

    def _note(
        self, kind: str, identity: str, name: str, place: Place | None, tensors: list[Tensor], **facts: Any
    ) -> int | None:
        """The first of `tensors` stands for them all. Returns its number in the trace."""
        self._repeats[kind, identity, self.step] += 1
        is_wanted = self._is_on() and self._repeats[kind, identity, self.step] <= _MAX_REPEATS
        values = readable(tensors[0]) if tensors and is_wanted else None
        if values is None:
            return None
        return self._write(
            kind, identity, name, place, summarise(values), trained=tensors[0].requires_grad, **facts
        )

    def _write(
        self, kind: str, identity: str, name: str, place: Place | None, summary: Summary, **facts: Any
    ) -> int:
        file, line = place or (None, None)
        value = Value(kind, identity, self.step, name, file, line, summary, self.precision, **facts)
        self._journal.write("value", **asdict(value))
        self._count += 1
        if self._count == MAX_VALUES:
            self._journal.report(
                "not-simulated", "trace", f"Only the first {MAX_VALUES:,} values are compared.", []
            )
        return self._count - 1


def _code_of(module: nn.Module) -> CodeType | None:
    # TorchScript's classes raise an error if asked for their forward in the usual way.
    forward = inspect.getattr_static(type(module), "forward", None)
    return inspect.unwrap(forward).__code__ if inspect.isfunction(forward) else None


class _GradientHook:
    # Keeps torch.save from warning about it.
    __torch_unserializable__ = True

    def __init__(self, tracer: Tracer, kind: str, identity: str, name: str, place: Place | None) -> None:
        self._tracer, self._description = tracer, (kind, identity, name, place)

    def __call__(self, gradient: Tensor | None) -> None:
        with unobserved():
            gradients = tensors_in(gradient)
            self._tracer._note(*self._description, gradients, inputs=self._tracer._origins_of(gradients))

    @classmethod
    def is_on(cls, tensor: Tensor) -> bool:
        return any(isinstance(hook, cls) for hook in (tensor._backward_hooks or {}).values())
