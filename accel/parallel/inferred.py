"""The spec of a model that was given none."""

from torch import nn

from accel.parallel.spec import HasSpec, ModelSpec


def spec_of(model: nn.Module) -> ModelSpec:
    return model.model_spec() if isinstance(model, HasSpec) else ModelSpec()
