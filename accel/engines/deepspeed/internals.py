"""The parts of DeepSpeed that are no public interface, and the reason why accel takes one release series.

tests/engines/test_internals.py looks each name up in DeepSpeed's source.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

# DeepSpeed releases a parameter once its set of users is empty, and this is ours.
_HOLDER = "accel"


def start_backward(engine: Any, loss: Tensor, is_partitioned: bool) -> Tensor:
    """Arrange what DeepSpeed's forward would have, had the script called that and not its own module."""
    if is_partitioned:
        engine.optimizer.clear_backward_seen_flag()
    loss = loss.clone()
    loss.register_hook(lambda _: engine._backward_prologue())
    return loss


def intercept_gradients(
    zero: Any, on_gradient: Callable[..., None], on_end: Callable[[], None]
) -> tuple[Callable[..., None], Callable[[], None]]:
    """Replace what ZeRO calls for each gradient and at the end of a pass. Returns the originals."""
    reduce = zero.reduce_ready_partitions_and_remove_grads
    end = zero.overlapping_partition_gradients_reduce_epilogue
    zero.reduce_ready_partitions_and_remove_grads = on_gradient
    zero.overlapping_partition_gradients_reduce_epilogue = on_end
    return reduce, end


class Stage1And2:
    def __init__(self, zero: Any) -> None:
        self._zero = zero

    @property
    def masters(self) -> Tensor:
        return self._zero.single_partition_of_fp32_groups[0]

    def fragment(self, parameter: Any) -> tuple[int, int, int]:
        """Where this rank's fragment starts in the parameter, its size, and its start in `masters`."""
        mapping = parameter._hp_mapping
        if mapping is None:
            return 0, 0, 0
        inside = mapping.lp_fragment_address
        return inside.start, inside.numel, mapping.hp_fragment_address.start

    def copy_masters_to_weights(self) -> None:
        self._zero.update_lp_params()


class Stage3:
    def __init__(self, zero: Any) -> None:
        self._zero = zero

    @property
    def masters(self) -> Tensor:
        return self._zero.fp32_partitioned_groups_flat[0]

    def offset(self, parameter: Any) -> int:
        """Where this rank's share of the parameter starts in `masters`."""
        return self._zero.grad_position[self._zero.get_param_id(parameter)][1]

    def share(self, parameter: Any) -> Tensor:
        """This rank's flat share of the weight, with any padding."""
        return parameter.ds_tensor.detach()

    def copy_masters_to_weights(self) -> None:
        self._zero._partition_all_parameters()
        self._zero._reassign_or_swap_out_partitioned_parameters(0)
        if kept_whole := self._zero.persistent_parameters:
            kept_whole[0].all_gather(kept_whole)


class Coordinator:
    """What gathers and releases the modules' weights under ZeRO 3."""

    def __init__(self, zero: Any) -> None:
        self._coordinator = zero.parameter_offload.get_param_coordinator()

    def manages(self, module: nn.Module) -> bool:
        return getattr(module, "ds_id", None) is not None

    def forget_path(self) -> None:
        """Stop prefetching along the path of an earlier pass."""
        if not self._coordinator.is_invalid_trace():
            self._coordinator._invalidate_trace()

    def hold(self, module: nn.Module, parameters: list[Any]) -> None:
        self._coordinator.fetch_sub_module(module, forward=True)
        for parameter in parameters:
            parameter.ds_active_sub_modules.add((_HOLDER, module.ds_id))

    def release(self, module: nn.Module, parameters: list[Any]) -> None:
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard((_HOLDER, module.ds_id))
        self._coordinator.release_sub_module(module, forward=True)
