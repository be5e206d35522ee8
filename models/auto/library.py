"""Every use of Transformers' internals: laying a model out, and converting its checkpoint's tensors.

These are the steps of `from_pretrained` and `save_pretrained`, taken apart so that no whole model is needed.
"""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from accel.errors import ModelError, import_extra, suggest
from accel.models.huggingface.files import CONFIG
from accel.models.huggingface.tensors import ComputedTensor, LazyTensor, StoredTensor

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.core_model_loading import WeightConverter

Value = TypeVar("Value", Tensor, LazyTensor)


def load_transformers(purpose: str = "This model") -> ModuleType:
    transformers = import_extra("transformers", "transformers", purpose)
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ModelError(
            f"Loading Transformers' classes by shard needs Transformers 5, and this is "
            f"{transformers.__version__}. Upgrade it with: pip install --upgrade transformers"
        )
    return transformers


def find_class(name: str) -> type[PreTrainedModel] | None:
    """The model class of this name that ships with Transformers."""
    transformers = load_transformers()
    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def parse_config(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Through a file, because `AutoConfig.from_pretrained` also translates the configs of older releases."""
    transformers = load_transformers()
    with tempfile.TemporaryDirectory() as folder, _blamed_on_the_config():
        Path(folder, CONFIG).write_text(json.dumps(saved), "utf-8")
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **overrides
        )
    if unknown := sorted(unused.keys() & overrides.keys()):
        raise ModelError(
            f"{type(config).__name__} has no option {unknown[0]!r}.{suggest(unknown[0], config.to_dict())}"
        )
    return config


def lay_out(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """An fp32 model with all its tensors on the meta device. `model_class` may be an `AutoModel...`."""
    transformers, initialization = load_transformers(), import_module("transformers.initialization")
    config = deepcopy(config)
    with ExitStack() as contexts:
        contexts.enter_context(_blamed_on_the_config())
        contexts.enter_context(torch.device("meta"))
        # Some constructors read the values of a torch.linspace.
        if safe_creation := getattr(initialization, "meta_device_safe_creation_ops", None):
            contexts.enter_context(safe_creation())
        if not issubclass(model_class, transformers.PreTrainedModel):
            return model_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        # The language model of a multimodal folder takes only its part of the config.
        text, wanted = config.get_text_config(), model_class.config_class
        takes_text = isinstance(text, wanted) and not isinstance(config, wanted)
        return model_class._from_config(text if takes_text else config, dtype=torch.float32)


def initialise(model: PreTrainedModel, names: list[str], seed: int) -> None:
    """Give these parameters and buffers the values that `from_pretrained` gives what a file lacks."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True
    for name in names:
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        empty = getattr(module, attribute)
        values = torch.zeros(empty.shape, dtype=empty.dtype, device="cpu")
        setattr(module, attribute, nn.Parameter(values) if isinstance(empty, nn.Parameter) else values)
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()


def harmless_keys(model: PreTrainedModel) -> tuple[list[str], list[str]]:
    """Patterns of the tensors that a file may lack, and of those that it may have in addition."""
    missing, extra = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected
    return list(missing or ()), list(extra or ())


def has_causal_loss(model: PreTrainedModel) -> bool:
    """Whether its `loss_function` is the common one of causal models, which is also the default."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    return LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss) is ForCausalLMLoss


def is_causal_lm(model: nn.Module) -> bool:
    """Without importing Transformers, which has been imported if this is one of its models."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return False
    return model.can_generate() and not model.config.is_encoder_decoder


def to_model_names(model: PreTrainedModel, stored: Mapping[str, StoredTensor]) -> dict[str, LazyTensor]:
    """A file's tensors, renamed and converted as `from_pretrained` does it, though none is read."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    renamings = [one for one in transforms if not isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix

    found: dict[str, LazyTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):  # Experts are stacked in the order of their numbers.
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        if name in wanted and wanted[name].is_floating_point():
            stored[key].refuse_quantised()
        if name in wanted and pattern is not None:
            conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, model))
            conversion.inputs.append((pattern, stored[key]))
        else:
            found[name if name in wanted else key] = stored[key]
    for name, conversion in conversions.items():
        found |= conversion.outputs(wanted[name].dtype)
    return found


def to_file_names(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors as `save_pretrained` stores them, which other programs expect too."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


@dataclass
class _Conversion:
    """One use of a converter, such as the stacking of one layer's experts."""

    converter: WeightConverter
    name: str
    model: PreTrainedModel
    inputs: list[tuple[str, StoredTensor]] = field(default_factory=list)

    def outputs(self, dtype: torch.dtype) -> Mapping[str, LazyTensor]:
        try:
            return self._run(lambda tensor: tensor)
        except (TypeError, AttributeError, ValueError):
            pass  # It does more than join and cut, so it needs whole tensors.
        try:
            empties = self._run(lambda tensor: torch.empty(tensor.shape, dtype=dtype, device="meta"))
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            first = self.inputs[0][1]
            raise ModelError(
                f"{first.key} in {first.path} and the tensors that go with it do not make {self.name} "
                f"({_first_line(error)}). Download or save the model again."
            ) from error

        def computed(name: str) -> LazyTensor:
            return ComputedTensor(empties[name].shape, lambda: self._run(lambda one: one.whole(dtype))[name])

        return {name: computed(name) for name in empties}

    def _run(self, read: Callable[[StoredTensor], Value]) -> dict[str, Value]:
        converter = deepcopy(self.converter)
        for pattern, tensor in self.inputs:
            converter.add_tensor(self.name, tensor.key, pattern, read(tensor))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


@contextmanager
def _blamed_on_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bad value surfaces as any type of error, from anywhere in a constructor.
        raise ModelError(
            f"Transformers cannot build a model from this {CONFIG} ({type(error).__name__}: "
            f"{_first_line(error)}). Correct it, or upgrade Transformers."
        ) from error


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
