"""What the layers of one forward pass share: mask, positions, rotary tables, cache and packing."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.backends.packing import Packing
from accel.backends.transfers import upload
from accel.errors import ModelError
from accel.host_copies import host_copy, remember
from accel.masks import Mask
from accel.models.config import ModelConfig
from accel.ops import IGNORED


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


def nearest(tensor: Tensor) -> Tensor:
    """The host's copy if there is one. What is worked out from that can be read without waiting."""
    values = host_copy(tensor)
    return tensor if values is None else values


class Context:
    """Derived from the inputs alone, so that every pipeline stage arrives at the same one.

    Hidden states are [B, prompt + S, H]. When `needed` [B, S] says which outputs will be read, and the host
    has its values and those of the masks, the states are packed to [tokens, H] without the padding.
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
        document_ids: Tensor | None = None,
    ) -> None:
        past = cache.length if cache else 0
        _check_inputs(config, input_ids, attention_mask, document_ids, cache)
        self.rows, self.length = input_ids.shape
        self.cache, self.device = cache, input_ids.device
        # A cache already holds the soft prompt.
        self.prompt = 0 if past else config.soft_prompt

        given = [tensor for tensor in (attention_mask, document_ids) if tensor is not None]
        on_host = all(host_copy(tensor) is not None for tensor in given)
        keep = documents = None
        if attention_mask is not None:
            keep = (nearest(attention_mask) if on_host else attention_mask) != 0
            keep = None if on_host and bool(keep.all()) else keep
        if document_ids is not None:
            documents = _document_starts(nearest(document_ids) if on_host else document_ids)
        self.positions = self._positions(past, keep if causal else None, documents)
        keep = None if keep is None else F.pad(keep, (config.soft_prompt, 0), value=True)

        self.packing: Packing | None = None
        # The sequences' lengths, where they lie end to end in the states and nothing in them is hidden.
        self.lengths: list[int] | None = None
        self.mask = Mask.causal() if causal else Mask()
        if keep is None and documents is None:
            self.lengths = [self.prompt + self.length] * self.rows if cache is None else None
        elif on_host and needed is not None and (wanted := host_copy(needed)) is not None:
            live = torch.ones_like(wanted) if keep is None else keep | F.pad(wanted, (self.prompt, 0))
            self.packing = Packing(live, self.device, documents)
            # A label on a padded token makes it a query that is no key, which only a mask can say.
            self.lengths = self.packing.lengths.each if keep is None or torch.equal(live, keep) else None
        if self.lengths is None and keep is not None:
            self.mask &= Mask.padding(self._on_device(keep))
        if self.lengths is None and documents is not None:
            self.mask &= Mask.documents(self._on_device(documents))
        # Set where attention runs on the packed states. Elsewhere it runs on rows, under `mask`.
        self.sequences = self.packing.lengths if self.packing and self.lengths is not None else None
        self.rotary = self._rotary_tables(config) if config.rotary_share else None

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        moved = upload(tensor, self.device)
        remember(moved, tensor)
        return moved

    def _positions(self, past: int, keep: Tensor | None, documents: Tensor | None) -> Tensor:
        """They start at 0 in each document, and after any padding on the left of `keep`."""
        starts = None if keep is None else (keep.cumsum(1) == 0).sum(1, keepdim=True)
        if documents is not None:
            starts = documents if starts is None else torch.maximum(documents, starts)
        columns = torch.arange(
            past, past + self.length, device=self.device if starts is None else starts.device
        )
        return columns[None] if starts is None else upload((columns - starts).clamp(min=0), self.device)

    def _rotary_tables(self, config: ModelConfig) -> tuple[Tensor, Tensor]:
        device, size = self.positions.device, config.rotary_size
        positions = self.positions + config.soft_prompt
        if self.prompt:
            before = torch.arange(self.prompt, device=device).expand(len(positions), -1)
            positions = torch.cat([before, positions], dim=1)
        if self.sequences is not None:
            positions = self.pack(positions)[None]
        rates = 1.0 / config.rotary_base ** (torch.arange(0, size, 2, device=device).float() / size)
        angles = positions[:, None, :, None].float() * rates
        return angles.cos(), angles.sin()

    def pack(self, rows: Tensor) -> Tensor:
        """[B, length, features] in the form that the blocks work on."""
        return rows if self.packing is None else self.packing.pack(rows)

    def unpack(self, hidden: Tensor) -> Tensor:
        """The reverse of `pack`."""
        return hidden if self.packing is None else self.packing.unpack(hidden)

    def without_prompt(self, hidden: Tensor) -> Tensor:
        """The [B, S, H] states of the input's own tokens. Not for packed states."""
        return hidden[:, self.prompt :] if self.prompt else hidden

    def select(self, hidden: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The [N, H] states of the tokens at (rows[n], columns[n]). If packed, those are on the host."""
        columns = columns + self.prompt
        if self.packing is None:
            return hidden.flatten(0, 1).index_select(0, upload(rows * hidden.shape[1] + columns, self.device))
        return hidden.index_select(
            0, upload(torch.from_numpy(self.packing.slots)[rows, columns], self.device)
        )

    def select_one_a_row(self, hidden: Tensor, columns: Tensor) -> Tensor:
        return self.select(hidden, torch.arange(self.rows, device=columns.device), columns)

    def labelled(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, H] and targets [N]: of the labelled positions if the host knows them, or else of all."""
        known = host_copy(labels)
        if known is None or (self.packing is None and bool((known != IGNORED).all())):
            return self.without_prompt(hidden).flatten(0, 1), labels.flatten()
        rows, columns = (known != IGNORED).nonzero(as_tuple=True)
        return self.select(hidden, rows, columns), upload(known[rows, columns], self.device)


def _document_starts(ids: Tensor) -> Tensor:
    """For each token, the column at which its document starts. A document is a run of equal ids."""
    columns = torch.arange(ids.shape[1], device=ids.device)
    return (columns * (ids != ids.roll(1, 1))).cummax(1).values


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


def _check_inputs(
    config: ModelConfig,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    document_ids: Tensor | None,
    cache: KeyValueCache | None,
) -> None:
    length = (cache.length if cache else 0) + input_ids.shape[1]
    if length > config.max_positions:
        raise ModelError(
            f"The input has {length} tokens and the model has {config.max_positions} positions. "
            "Shorten the input, or build the model with a larger seq_len."
        )
    if attention_mask is not None:
        check_shape("attention_mask", attention_mask, len(input_ids), length)
    if document_ids is not None:
        check_shape("document_ids", document_ids, *input_ids.shape)
        if cache or config.soft_prompt:
            raise ModelError(
                f"A {'cache' if cache else 'soft prompt'} comes before a whole row, so only the row's first "
                "document could see it. Leave document_ids out, and give each document a row of its own."
            )
