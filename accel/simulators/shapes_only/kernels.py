"""The device's kernels, which compute a call whose tensors are all small and otherwise only allocate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.simulators import rules
from accel.simulators.card import CARD
from accel.simulators.operators import Arguments, Operator, copy_kernel, on_host, tensors_in
from accel.simulators.shapes_only import values
from accel.simulators.shapes_only.observer import Observer
from accel.simulators.shapes_only.outlines import Outline, Outliner
from accel.simulators.shapes_only.values import BLANK, GUESSED, KNOWN, grade_of, is_float, is_small
from accel.simulators.shapes_only.wrapping import untraced, wrap
from accel.simulators.vendor_driver import VendorDriver

_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CHOOSERS = ("topk", "argmax", "multinomial")
# An operator that has no outline is really run, on at most so many elements.
_MOST_UNOUTLINED = 2**26
_IN_PLACE = Outline(None, [], {}, None, 0)


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """All that an outline depends on. The tensors are collected on the way."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (list, tuple)):
        return tuple([_signature(item, tensors) for item in value])
    return type(value), None if isinstance(value, torch.Generator) else value


class _ShapeOperator:
    def __init__(
        self, overload: Any, compute: Callable[..., Any] | None, driver: VendorDriver, observer: Observer
    ) -> None:
        self._real, self._observer = Operator(overload, driver, compute), observer
        self._outliner = Outliner(overload, driver, compute)
        self._outlines: dict[Any, Outline | None] = {}
        self._name = self._real.name
        self._by_values = not _BY_VALUES.isdisjoint(overload.tags)
        self._outputs = {argument.name for argument in overload._schema.arguments if argument.is_out}
        # An optimizer's kernels get other numbers in each step, and there is nothing to find out.
        self._only_writes = not overload._schema.returns and not self._outputs

    def __call__(self, args: Any, kwargs: Arguments) -> Any:
        torch._C._set_multithreading_enabled(False)
        CARD.operators += 1
        if self._name == "index":
            args = (args[0], _without_masks(args[1]))
        tensors: list[Tensor] = []
        signature = _signature(args, tensors), tuple(kwargs), _signature(list(kwargs.values()), tensors)
        outline = _IN_PLACE if self._only_writes else self._outline(signature, args, kwargs, tensors)
        if outline is None:
            return self._run_anyway(args, kwargs, tensors)
        if outline.flops:
            self._observer.computed(outline.flops)
        grade = grade_of(tensors)
        every = (*tensors, *outline.made, *outline.resized.values())
        if grade > BLANK and all(is_small(tensor, grade) for tensor in every):
            try:
                return self._compute(args, kwargs, tensors, grade)
            except (RuntimeError, IndexError):
                # Stand-ins can fail a check that real values would pass.
                if grade == KNOWN:
                    raise
        return self._skip(outline, args, kwargs, tensors)

    def _outline(self, signature: Any, args: Any, kwargs: Arguments, tensors: list[Tensor]) -> Outline | None:
        if signature not in self._outlines:
            try:
                needs_values = torch.Tag.data_dependent_output in self._real.overload.tags
                self._outlines[signature] = None if needs_values else self._outliner(args, kwargs, tensors)
            except Exception as error:
                # Where the real kernel can run, it is the better judge of a mistake.
                lacking = self._by_values or isinstance(error, NotImplementedError)
                if not lacking and not all(map(is_small, tensors)):
                    raise
                self._outlines[signature] = None
        return self._outlines[signature]

    def _written(self, args: Any, kwargs: Arguments) -> list[tuple[str, Tensor]]:
        given = dict(zip(self._real.positional, args, strict=False), **kwargs) if self._real.written else {}
        return [(name, tensor) for name in self._real.written for tensor in tensors_in(given.get(name))]

    def _compute(self, args: Any, kwargs: Arguments, tensors: list[Tensor], grade: int) -> Any:
        result = self._real(args, kwargs)
        if grade < KNOWN:
            for tensor in (*tensors_in(result), *(tensor for _, tensor in self._written(args, kwargs))):
                values.set_grade(tensor, GUESSED)
                # The variance of equal stand-ins is zero, for one, and a NaN would have the step skipped.
                if tensor.is_floating_point() and tensor.element_size() > 1 and is_small(tensor, GUESSED):
                    view = values.on_the_host(tensor)
                    if not view.isfinite().all():
                        view.nan_to_num_(1, 1, -1)
        return result

    def _skip(self, outline: Outline, args: Any, kwargs: Arguments, tensors: list[Tensor]) -> Any:
        result = outline.allocate(tensors)
        written = self._written(args, kwargs)
        for name, tensor in written:
            values.lose(tensor, values.stand_in(tensor.dtype, self._name) if name in self._outputs else None)
        for tensor in tensors_in(result) if outline.made else ():
            if self._name in _CHOOSERS and not is_float(tensor.dtype) and is_small(tensor):
                values.spread(tensor, self._choices(args))
            elif not any(tensor is other for _, other in written):
                values.lose(tensor, values.stand_in(tensor.dtype, self._name))
        return result

    def _choices(self, args: Any) -> int:
        dim = dict(zip(self._real.positional, args, strict=False)).get("dim")
        return args[0].shape[-1 if dim is None else dim] if args[0].dim() else 1

    def _run_anyway(self, args: Any, kwargs: Arguments, tensors: list[Tensor]) -> Any:
        grade = grade_of(tensors)
        if self._name == "equal" and grade < KNOWN:
            self._observer.read(torch.empty((), dtype=torch.bool, device="cpu"))
            return args[0].shape == args[1].shape
        if sum(tensor.numel() for tensor in tensors) > _MOST_UNOUTLINED:
            raise rules.not_simulated(f"{self._real.label} on so large a tensor, with shapes only,")
        deciding = [tensor for tensor in tensors if not is_float(tensor.dtype)] or tensors
        if self._by_values and grade_of(deciding) < KNOWN:
            self._observer.shaped_by_values(self._real.label)
        for tensor in tensors:
            if grade_of([tensor]) == BLANK:
                # A mask that keeps everything needs the most memory.
                values.on_the_host(tensor).fill_(1)
        return self._compute(args, kwargs, tensors, grade)


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """As the card's kernel does. Then only the mask's values decide the shape, and not the table's."""
    return [
        part
        for index in indices
        for part in (
            index.nonzero().unbind(1) if index is not None and index.dtype is torch.bool else [index]
        )
    ]


def _copy_kernel(driver: VendorDriver, observer: Observer) -> Callable[..., Tensor]:
    real = copy_kernel(driver)

    @untraced
    def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        torch._C._set_multithreading_enabled(False)
        CARD.operators += 1
        with on_host():
            grade = grade_of(tensors_in(source))
            if target.is_cpu and grade < KNOWN:
                observer.read(source)
            if grade > BLANK and is_small(target, grade):
                real(target, source)
                values.set_grade(
                    target, grade if values.fills_storage(target) else min(grade, grade_of([target]))
                )
                return target
            CARD.check_dtype(target.dtype)
            if isinstance(source, Tensor) and source.shape != target.shape:
                source.expand(target.shape)  # Raises if the shapes do not go together.
            if target.is_cpu and is_small(target):
                values.on_the_host(target).fill_(values.stand_in(target.dtype))
                values.set_grade(target, min(GUESSED, grade_of([target])))
            else:
                values.lose(target, values.stand_in(target.dtype))
        return target

    return copy


def install(driver: VendorDriver, observer: Observer) -> None:
    def item(vendors: Callable[..., Any], tensor: Tensor) -> Any:
        grade = grade_of([tensor])
        if grade < KNOWN:
            observer.read(tensor)
        if grade > BLANK:
            return vendors(tensor)
        return torch.tensor(values.stand_in(tensor.dtype), dtype=tensor.dtype, device="cpu").item()

    driver.operator = lambda overload, compute: _ShapeOperator(overload, compute, driver, observer)  # type: ignore[method-assign]
    driver.replace("aten::copy_", _copy_kernel(driver, observer))
    wrap(driver, "aten::_local_scalar_dense", item)
