"""What is known of the model call in progress."""

from contextvars import ContextVar
from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor

from accel.backends.packing import Packing


@dataclass
class FusedCall:
    """Worked out on the host, before the model starts.

    Attributes:
        attention_mask: The caller's, by which the model's requests for masks are recognised.
        position_ids: The caller's.
        packing: The real tokens. None leaves attention and padding to the model.
        skips_padding: Whether blocks see only the real tokens, as one row.
        documents: The sequences that restarting `position_ids` mark, if they restart.
        defers_logits: Whether the head waits for the loss to say what it needs.
        labelled: [batch, length], true where the loss has a target. None if the host does not know.
        checks_attention: On a twin, whether to compare each layer's own attention with plain attention.
    """

    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None
    packing: Packing | None = None
    skips_padding: bool = False
    documents: Packing | None = None
    defers_logits: bool = False
    labelled: NDArray | None = None
    checks_attention: bool = False


CURRENT: ContextVar[FusedCall | None] = ContextVar("accel's fused call", default=None)


def current_call() -> FusedCall | None:
    # torch.compile cannot trace a context variable.
    return None if torch.compiler.is_compiling() else CURRENT.get()
