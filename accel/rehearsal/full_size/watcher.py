"""Measures a script from inside its process."""

import os
import re
import resource
import signal
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

import accel
from accel.backends.base import Accelerator
from accel.parallel.calls import in_backward
from accel.rehearsal.full_size import planned
from accel.rehearsal.full_size.alone import stand_alone
from accel.rehearsal.full_size.ledger import Ledger
from accel.rehearsal.full_size.roles import Roles
from accel.rehearsal.full_size.summary import Summary
from accel.rehearsal.journal import JournalWriter
from accel.rehearsal.rank import BackwardPass, Watcher
from accel.simulators import shapes_only
from accel.simulators.callers import Place, callers, stack

_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
_ACCEL = Path(accel.__file__).parent
_OURS = (f"{_ACCEL}/simulators/", f"{_ACCEL}/backends/redirect/", __file__)
# Reads from these files are not reported: they only move values, or take the path of an ordinary step.
_KNOWN_READERS = re.compile(
    rf"^{re.escape(str(_ACCEL))}/engines/|/torch(_npu/npu)?/(amp/|distributed/fsdp/|nn/modules/_functions)"
)
_PRINTERS = re.compile(r"/torch(_npu/utils)?/(_tensor_str|storage)\.py")
# A vendor's process group frees a finished collective's tensors from a thread that polls once a second.
_WATCHDOG_SECONDS = 1.2
_LARGE_TENSOR, _LARGEST_FILE = 2**20, 2**28
_DECISION = "A condition here rests on values that were not computed. The real job may take another path."
_COUNT = (
    "Whole numbers that were not computed are read here. Sizes made from them may differ in the real job."
)
_NUMBER = "Values that were not computed are read here. That is harmless if they are only logged or saved."


def _reader() -> str:
    """The file of the code that has asked for values."""
    files = (frame.f_code.co_filename for frame in stack())
    return next((file for file in files if not file.startswith(_OURS)), "")


class FullSizeWatcher(Watcher):
    def __init__(self, journal: JournalWriter, hw: Accelerator, options: Mapping[str, Any]) -> None:
        super().__init__(journal, hw, options)
        if problem := shapes_only.why_not(hw.name):
            journal.write("unusable", message=problem)
            os._exit(2)
        # Plan as for the real card, which computes half precision natively although this CPU may not.
        hw.capabilities = replace(
            hw.capabilities, native_bf16=options["native_bf16"], native_fp16=options["native_fp16"]
        )
        stand_alone(options["host_memory"])
        self._ledger = Ledger(hw.device_type)
        self._allocator = shapes_only.install(hw.name, self)
        self._roles, self._plans = Roles(self._ledger), planned.collect_plans()
        self._peak, self._ranks = 0, 1
        self._updates: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        signal.signal(signal.SIGXFSZ, lambda *_: journal.write("large file", places=callers()))
        self._full_at: list[Place] | None = None

    def allocated(self, storage: UntypedStorage) -> None:
        block = self._ledger.note(storage)
        if block.role is None and in_backward() and torch.is_grad_enabled():
            block.role = "recomputed"
        if self._full_at is None and self._allocator.is_overdrawn():
            self._full_at = callers()

    def computed(self, flops: int) -> None:
        self._ledger.steps[-1].flops += flops

    def communicated(self, kind: str, size: int, ranks: int, buffers: list[Tensor]) -> None:
        step = self._ledger.steps[-1]
        step.calls[kind, ranks] += 1
        step.sizes[kind, ranks] += size
        self._ledger.assign("communicated", buffers)

    def read(self, tensor: Tensor) -> None:
        if tensor.nbytes > _LARGE_TENSOR:
            # The script may be saving a checkpoint, which could fill the disk. Limit the size of its files.
            most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            if most == resource.RLIM_INFINITY or most > _LARGEST_FILE:
                resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, most))
        reader = _reader()
        if _KNOWN_READERS.search(reader):
            return
        if tensor.is_floating_point() or _PRINTERS.search(reader):
            self.journal.report("not-simulated", "value-read", _NUMBER)
        elif tensor.dtype is torch.bool:
            self.journal.report("not-simulated", "value-decides", _DECISION)
        else:
            self.journal.report("not-simulated", "value-counts", _COUNT)

    def shaped_by_values(self, operator: str) -> None:
        message = f"The shape from {operator} rests on values that were not computed, and so may the peak."
        if not any(readers.search(_reader()) for readers in (_KNOWN_READERS, _PRINTERS)):
            self.journal.report("not-simulated", "value-shapes", message)

    def run_backward(self, backward: BackwardPass) -> object:
        if backward.accumulates:
            self._roles.watch_gradients(backward.roots)
        if backward.is_nested or not backward.accumulates:
            return backward.run()
        self._ledger.begin("backward")
        try:
            return backward.run()
        finally:
            self._ledger.begin("forward")

    def before_step(self, optimizer: Optimizer) -> None:
        self._ledger.begin("update")
        self._roles.note_optimizer(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._roles.note_optimizer(optimizer)
        # The script may reset the allocator's figure, or leave its group, before it ends.
        self._take_readings()
        # A step of several optimizers ends with the first of them.
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        if self._updates[optimizer] >= len(self._ledger.steps):
            self._ledger.end_step()
            if len(self._ledger.steps) == 2 and self._ranks > 1:
                # In a real step that thread frees DDP's first buckets before DDP rebuilds them.
                time.sleep(_WATCHDOG_SECONDS)
        else:
            self._ledger.begin("forward")

    def _take_readings(self) -> None:
        self._peak = max(self._peak, self._allocator.peak())
        self._ranks = max(self._ranks, dist.get_world_size() if dist.is_initialized() else 1)

    def finish(self) -> None:
        self._roles.find_weights()
        self._take_readings()
        measured = Summary(self._ledger).to_json(self._peak)
        peak = measured["peak"]["bytes"] if measured["peak"] else 0
        # Expandable segments all but remove fragmentation, and the simulator cannot run them.
        settings = ",".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS)
        may_fragment = "expandable_segments:True" not in settings.replace(" ", "")
        measured["fits"] = peak <= self._allocator.capacity and not (
            may_fragment and self._full_at is not None
        )
        ranks = max([self._ranks, *(ranks for step in self._ledger.steps for _, ranks in step.calls)])
        plan = planned.with_measured_memory(self._plans, measured)
        self.journal.write("measured", **measured, ranks=ranks, full_at=self._full_at, plan=plan)
