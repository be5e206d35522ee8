"""The vendor's gradient scaler, which knows both ways of overflowing, made to behave like torch's."""

from functools import cache
from typing import Any


@cache
def scaler_class(vendors: type) -> type:
    class GradScaler(vendors):
        def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            # The vendor leaves unscaling to a fused optimizer, and the card's fused AdamW does none.
            if not getattr(optimizer, "_step_supports_amp_scaling", False):
                return super().step(optimizer, *args, **kwargs)
            optimizer._step_supports_amp_scaling = False
            try:
                return super().step(optimizer, *args, **kwargs)
            finally:
                optimizer._step_supports_amp_scaling = True

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            # The vendor's state has a key that a state saved on another backend lacks.
            super().load_state_dict({"dynamic": True, **state_dict} if state_dict else state_dict)

    return GradScaler
