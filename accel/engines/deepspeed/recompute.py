"""Recomputation under ZeRO 3, whose hooks release a module's weights and so must not run a second time."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, ClassVar

from torch import Tensor, nn

from accel.parallel.calls import Call
from accel.parallel.recompute import Recomputation


class InsideHooks(Recomputation):
    # Between a recomputation and its use, ZeRO 3 empties a frozen weight, and torch would take that for a
    # change of shape. An early stop would skip the hooks in which inner layers release their weights.
    options: ClassVar[dict[str, Any]] = {
        "use_reentrant": False,
        "determinism_check": "none",
        "early_stop": False,
    }
    reruns_hooks = False

    def wrap(self, module: nn.Module, wrapper: Call, *arguments: Any) -> None:
        applied = getattr(module.forward, "_accel_wrappers", ())
        if wrapper not in applied:
            wrapped = partial(wrapper, module, module.forward, *arguments)
            # Transformers reads the signature of a model's forward.
            update_wrapper(wrapped, module.forward, updated=())
            vars(wrapped)["_accel_wrappers"] = (*applied, wrapper)
            vars(module)["forward"] = wrapped

    def run(self, module: nn.Module, function: Callable[[Any], Any], value: Any) -> Any:
        return super().run(module, partial(_times_one, function), value)


def _times_one(function: Callable[[Any], Any], value: Any) -> Any:
    """The backward pass of this last multiplication starts the recomputation, before any layer's has begun.

    A layer that was recomputed from inside its own backward pass would release the weight that it is using.
    """
    output = function(value)
    return output * output.new_ones(()) if isinstance(output, Tensor) and output.requires_grad else output
