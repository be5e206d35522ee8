"""Watches torch's modules, backward passes and optimizers, to learn what each storage is for."""

import gc
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from accel.parallel.calls import in_backward
from accel.parallel.usage import graph_nodes
from accel.rehearsal.full_size.ledger import Ledger
from accel.simulators.shapes_only.wrapping import untraced


class Roles:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._leaves = WeakIdKeyDictionary()
        self._has_searched = False
        # Whole weights may be gone again before the first step, as when a model is moved and then sharded.
        register_module_parameter_registration_hook(
            lambda _, name, weight: ledger.assign("weights", [weight])
        )
        move, backward = nn.Module._apply, torch.autograd.backward

        @wraps(move)
        def watched_move(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = move(module, *args, **kwargs)
            ledger.assign("weights", module.parameters(recurse=False))
            return result

        @wraps(backward)
        def watched_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self._watch_leaves(tensors)
            if in_backward():
                return backward(tensors, *args, **kwargs)
            ledger.begin("backward")
            try:
                return backward(tensors, *args, **kwargs)
            finally:
                ledger.begin("forward")

        nn.Module._apply = watched_move  # type: ignore[method-assign, assignment]
        torch.autograd.backward = watched_backward

    def find_weights(self) -> None:
        """Frozen and sharded ones too, which neither a graph nor an optimizer holds."""
        if not self._has_searched:
            self._has_searched = True
            tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
            self._ledger.assign("weights", (each for each in tensors if isinstance(each, nn.Parameter)))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        members = [member for group in optimizer.param_groups for member in group["params"]]
        self._ledger.assign("gradients", (member.grad for member in members))
        # A member that is no weight is a master copy.
        self._ledger.assign("optimizer", [*members, *tree_leaves(list(optimizer.state.values()))])

    @untraced
    def _watch_leaves(self, roots: Any) -> None:
        self.find_weights()
        for root in tree_leaves(roots):
            for node in graph_nodes(root) if isinstance(root, Tensor) else ():
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, nn.Parameter) and leaf.requires_grad and leaf not in self._leaves:
                    self._leaves[leaf] = None
                    self._ledger.assign("weights", [leaf])
                    leaf.register_post_accumulate_grad_hook(self._note_gradient)

    @untraced
    def _note_gradient(self, leaf: Tensor) -> None:
        self._ledger.assign("gradients", [leaf.grad])
