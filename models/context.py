"""What the layers of one forward pass share: mask, positions, rotary tables, cache and packing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.backends import accelerator_for
from accel.errors import ModelError
from accel.masks import Mask
from accel.models.config import ModelConfig


class KeyValueCache:
    """The keys and values of the tokens seen so far, for each attention layer."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self._layers:
            old_keys, old_values = self._layers[layer]
            keys, values = torch.cat([old_keys, keys], dim=2), torch.cat([old_values, values], dim=2)
        self._layers[layer] = keys, values
        return keys, values


def on_host(tensor: Tensor) -> bool:
    """Whether reading its values is free. Elsewhere it would stall the device's queue."""
    return not tensor.is_meta and accelerator_for(tensor.device).capabilities.host_memory


class Context:
    """Derived from the inputs alone, so that every pipeline stage arrives at the same one.

    Hidden states are [B, prompt + S, H]. When `needed` [B, S] says which outputs will be read, and the
    host computes, they are packed to [tokens, H] without the padding, and only attention sees rows.
    """

    def __init__(
        self,
        config: ModelConfig,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        *,
        causal: bool,
        needed: Tensor | None = None,
        cache: KeyValueCache | None = None,
    ) -> None:
        past = cache.length if cache else 0
        _check_inputs(config, input_ids, attention_mask, past)
        self.rows, self.length = input_ids.shape
        self.cache = cache
        # A cache already holds the soft prompt.
        self.prompt = 0 if past else config.soft_prompt

        keep = None if attention_mask is None else attention_mask != 0
        if keep is not None and on_host(keep) and bool(keep.all()):
            keep = None
        self.positions = torch.arange(past, past + self.length, device=input_ids.device)[None]
        if causal and keep is not None:
            left_padding = (keep.cumsum(1) == 0).sum(1, keepdim=True)
            self.positions = (self.positions - left_padding).clamp(min=0)

        self._kept: Tensor | None = None
        # The rows' lengths, where they lie end to end in the hidden states and nothing in them is hidden.
        self.lengths: list[int] | None = None
        if keep is None and cache is None:
            self.lengths = [self.prompt + self.length] * self.rows
        if keep is not None:
            keep = F.pad(keep, (config.soft_prompt, 0), value=True)
            if needed is not None and on_host(keep):
                live = keep | F.pad(needed, (self.prompt, 0))
                self._plan_packing(live)
                self.lengths = keep.sum(1).tolist() if torch.equal(live, keep) else None
                keep = keep[:, : self._width]
        self.mask = Mask.causal() if causal else Mask()
        if keep is not None:
            self.mask &= Mask.padding(keep)
        self.rotary = self._rotary_tables(config) if config.rotary_share else None

    def _plan_packing(self, live: Tensor) -> None:
        used_columns = live.any(0).nonzero()
        self._width = int(used_columns[-1]) + 1 if len(used_columns) else 1
        live = live[:, : self._width].flatten()
        self._kept = live.nonzero().squeeze(1)
        self._slots = (live.cumsum(0) - 1).view(self.rows, self._width)

    def _rotary_tables(self, config: ModelConfig) -> tuple[Tensor, Tensor]:
        device, size = self.positions.device, config.rotary_size
        positions = self.positions + config.soft_prompt
        if self.prompt:
            before = torch.arange(self.prompt, device=device).expand(len(positions), -1)
            positions = torch.cat([before, positions], dim=1)
        if self._kept is not None:
            positions = positions[:, : self._width]
        rates = 1.0 / config.rotary_base ** (torch.arange(0, size, 2, device=device).float() / size)
        angles = positions[:, None, :, None].float() * rates
        return angles.cos(), angles.sin()

    def pack(self, rows: Tensor) -> Tensor:
        """[B, length, features] in the form that the blocks work on."""
        if self._kept is None:
            return rows
        return rows[:, : self._width].flatten(0, 1).index_select(0, self._kept)

    def unpack(self, hidden: Tensor) -> Tensor:
        """The reverse of `pack`, cut to the longest row."""
        if self._kept is None:
            return hidden
        rows = hidden.new_zeros(self.rows * self._width, hidden.shape[-1])
        return rows.index_copy_(0, self._kept, hidden).unflatten(0, (self.rows, self._width))

    def without_prompt(self, hidden: Tensor) -> Tensor:
        """The [B, S, H] states of the input's own tokens. Not for packed states."""
        return hidden[:, self.prompt :] if self.prompt else hidden

    def select(self, hidden: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The [N, H] states of the input's tokens at (rows[n], columns[n])."""
        columns = columns + self.prompt
        if self._kept is None:
            return hidden.flatten(0, 1).index_select(0, rows * hidden.shape[1] + columns)
        return hidden.index_select(0, self._slots[rows, columns])

    def select_one_a_row(self, hidden: Tensor, columns: Tensor) -> Tensor:
        return self.select(hidden, torch.arange(self.rows, device=columns.device), columns)

    def labelled(self, hidden: Tensor, labels: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, H] and targets [N] that include every `counted` position; on the host, only those."""
        if self._kept is None and (not on_host(labels) or bool(counted.all())):
            return self.without_prompt(hidden).flatten(0, 1), labels.flatten()
        rows, columns = counted.nonzero(as_tuple=True)
        return self.select(hidden, rows, columns), labels[rows, columns]


def check_shape(name: str, tensor: object, *shape: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape != shape:
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ModelError(f"{name} must be a tensor of shape {list(shape)} for this batch, not {found}.")


def check_input_ids(input_ids: object) -> None:
    if not isinstance(input_ids, Tensor):
        raise ModelError(f"input_ids must be a [batch, length] tensor, not {type(input_ids).__name__}.")
    if input_ids.dim() != 2 or not input_ids.shape[1] or input_ids.dtype not in (torch.int64, torch.int32):
        raise ModelError(
            "input_ids must be [batch, length] token numbers (torch.long) with at least one token a row, "
            f"not {input_ids.dtype} of shape {list(input_ids.shape)}."
        )


def _check_inputs(config: ModelConfig, input_ids: Tensor, attention_mask: Tensor | None, past: int) -> None:
    length = past + input_ids.shape[1]
    if length > config.max_positions:
        raise ModelError(
            f"The input has {length} tokens and the model has {config.max_positions} positions. "
            "Shorten the input, or build the model with a larger seq_len."
        )
    if attention_mask is not None:
        check_shape("attention_mask", attention_mask, len(input_ids), length)
