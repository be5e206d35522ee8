"""The vendor's fused Adam and AdamW, behind the behaviour of an ordinary optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from accel.errors import BackendError

_VENDOR_CLASSES = {"adamw": "NpuFusedAdamW", "adam": "NpuFusedAdam"}
_MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdam(torch.optim.Optimizer):
    """Has torch's maths and state, and takes new `.grad` tensors at every step.

    At its first step the vendor's optimizer moves weights, gradients and moments into flat buffers, and
    from then on reads nothing else. So gradients are copied into the tensors it first saw, and it is built
    anew when the state is replaced or a different set of parameters has gradients.
    """

    def __init__(
        self,
        vendor: Any,
        groups: list[dict[str, Any]],
        *,
        rule: str = "adamw",
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = True,
    ) -> None:
        if rule not in _VENDOR_CLASSES or not bias_correction:
            raise BackendError(
                "The npu-fused kernel computes only Adam and AdamW with bias correction. "
                "Use --optimizer-kernel auto."
            )
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        for group in self.param_groups:
            for parameter in group["params"]:
                _check_can_be_flattened(parameter)
        self._vendor_class = getattr(vendor.optim, _VENDOR_CLASSES[rule])
        self._fused: Any = None
        self._sources: list[dict[str, Any]] = []
        self._gradients: dict[Tensor, Tensor] = {}
        self._layout: list[tuple[int, ...]] = []

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        given = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        if not given:
            return
        changed = self._layout_of(given) != self._layout
        if changed:
            self._build(given)
        for parameter, gradient in given.items():
            parameter.grad = self._gradients[parameter].copy_(gradient)
        for fused_group, source in zip(self._fused.param_groups, self._sources, strict=True):
            fused_group.update({key: source[key] for key in ("lr", "betas", "eps", "weight_decay")})
        self._fused.step()
        for parameter, gradient in given.items():
            parameter.grad = gradient
            fused_state = self._fused.state[parameter]
            self.state[parameter].update(
                fused_state, step=torch.tensor(float(fused_state["step"]), device="cpu")
            )
        if changed:
            self._keep_buffers_alive(given)
        self._layout = self._layout_of(given)

    def _layout_of(self, given: dict[Tensor, Tensor]) -> list[tuple[int, ...]]:
        """Changes whenever the vendor's buffers stop being the parameters and their state."""
        states = ((p, self.state[p]) for p in given)
        return [
            (id(p), p.data_ptr(), int(state.get("step", 0)), *(id(state.get(key)) for key in _MOMENTS))
            for p, state in states
        ] + [(id(group),) for group in self.param_groups]

    def _build(self, given: dict[Tensor, Tensor]) -> None:
        self._sources, groups = [], []
        for source in self.param_groups:
            # The vendor keeps one step count for a whole group.
            by_step = defaultdict(list)
            for parameter in source["params"]:
                if parameter in given:
                    by_step[int(self.state[parameter].get("step", 0))].append(parameter)
            groups += [{"params": parameters} for parameters in by_step.values()]
            self._sources += [source] * len(by_step)
        self._fused = self._vendor_class(groups)
        self._gradients = {parameter: torch.empty_like(parameter) for parameter in given}
        for parameter in given:
            if state := self.state[parameter]:
                self._fused.state[parameter] = {**state, "step": int(state["step"])}

    def _keep_buffers_alive(self, given: dict[Tensor, Tensor]) -> None:
        """Weights and moments now point into buffers that they do not own, and may outlive this optimizer."""
        for parameter in given:
            parameter.untyped_storage()._owner = self._fused.get_combined_params()  # type: ignore[attr-defined]
            for key in _MOMENTS:
                storage = self.state[parameter][key].untyped_storage()
                storage._owner = self._fused.combined_param_states_indexed_by_group


def _check_can_be_flattened(parameter: Tensor) -> None:
    whole = type(parameter.data) is Tensor and parameter.untyped_storage().nbytes() == parameter.nbytes
    if not whole or parameter.device.type != "npu" or parameter.dtype not in (torch.float32, torch.float16):
        raise BackendError(
            "The npu-fused kernel takes fp32 or fp16 NPU parameters that are neither shards nor views, "
            f"and one is a {parameter.dtype} {type(parameter.data).__name__} on {parameter.device}"
            f"{'' if whole else ' that shares its memory'}. Use --optimizer-kernel multi-tensor."
        )
