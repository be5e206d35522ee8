"""Watches torch's modules, gradients and optimizers, to learn what each storage is for."""

import gc
from collections.abc import Sequence
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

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
        move = nn.Module._apply

        @wraps(move)
        def watched_move(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = move(module, *args, **kwargs)
            ledger.assign("weights", module.parameters(recurse=False))
            return result

        nn.Module._apply = watched_move  # type: ignore[method-assign, assignment]

    def find_weights(self) -> None:
        """Search the heap once, for frozen and sharded weights that no graph or optimizer holds."""
        if not self._has_searched:
            self._has_searched = True
            tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
            self._ledger.assign("weights", (each for each in tensors if isinstance(each, nn.Parameter)))

    def note_optimizer(self, optimizer: Optimizer) -> None:
        members = [member for group in optimizer.param_groups for member in group["params"]]
        self._ledger.assign("gradients", (member.grad for member in members))
        # An optimizer's parameter that is not one of the model's is an fp32 master copy.
        self._ledger.assign("optimizer", [*members, *tree_leaves(list(optimizer.state.values()))])

    @untraced
    def watch_gradients(self, roots: Sequence[object]) -> None:
        """Mark the gradient of each parameter that a backward pass from `roots` reaches, as it arrives."""
        self.find_weights()
        for root in roots:
            for node in graph_nodes(root) if isinstance(root, Tensor) else ():
                leaf = getattr(node, "variable", None)
                if isinstance(leaf, nn.Parameter) and leaf.requires_grad and leaf not in self._leaves:
                    self._leaves[leaf] = None
                    self._ledger.assign("weights", [leaf])
                    leaf.register_post_accumulate_grad_hook(self._note_gradient)

    @untraced
    def _note_gradient(self, leaf: Tensor) -> None:
        self._ledger.assign("gradients", [leaf.grad])
