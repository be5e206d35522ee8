"""What a run with shapes only tells whoever is measuring it."""

from typing import Protocol

from torch import Tensor, UntypedStorage


class Observer(Protocol):
    def allocated(self, storage: UntypedStorage) -> None:
        """A storage on the device was made, or has another size."""

    def computed(self, flops: int) -> None: ...

    def communicated(self, kind: str, size: int, ranks: int, buffers: list[Tensor]) -> None:
        """A collective of device tensors. `size` is the bytes of its larger side, input or output."""

    def read(self, tensor: Tensor) -> None:
        """The host took values that were never computed."""

    def shaped_by_values(self, operator: str) -> None:
        """The shape of a result came from values that were never computed."""
