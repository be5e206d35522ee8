"""How gradients get from the ranks' backward passes to the masters, and weights back to the model."""

# ruff: noqa: B027
from abc import ABC, abstractmethod
from collections.abc import Iterable

from torch import Tensor

from accel.errors import ModelError
from accel.parallel.pieces import Piece


class DataParallel(ABC):
    """The last step of `parallelize`. Each backward pass averages gradients over the data-parallel ranks."""

    # Whether each pass communicates, so that all ranks must run equally many.
    communicates_in_passes = False

    @property
    @abstractmethod
    def pieces(self) -> list[Piece]: ...

    @abstractmethod
    def make_trainable(self, names: list[str]) -> None:
        """Give masters to parameters that were frozen until now."""

    @abstractmethod
    def take_gradients(self) -> None:
        """Finish the reduction, and leave the result in the masters' `.grad`."""

    @abstractmethod
    def publish(self) -> None:
        """Bring the weights that the model computes with in line with the masters."""

    @abstractmethod
    def gradient_takers(self) -> Iterable[Tensor]:
        """The tensors whose `.grad` a backward pass fills."""

    @abstractmethod
    def has_final_gradients(self, last: bool) -> bool:
        """Whether each parameter's `.grad` is the mean over the ranks after this backward pass."""

    def backward(self, loss: Tensor, first: bool, last: bool) -> None:
        """`first` and `last` say which of a step's passes this is."""
        loss.backward()

    def expect_more_passes(self, more: bool) -> None:
        """Say, before a backward pass, whether the step is sure to have another."""

    def before_backward(self, loss: Tensor) -> None:
        """Get ready for a backward pass through this model, which may be another engine's."""

    def after_backward(self) -> None: ...

    def release_weights(self) -> None:
        """No backward pass will follow the last forward pass."""

    def forget_gradients(self) -> None:
        """Drop whatever was kept of this step's gradients outside `.grad`."""


def cannot_unfreeze(names: list[str], why: str) -> ModelError:
    return ModelError(
        f"{names[0]} was frozen at accel.prepare and cannot be unfrozen here: {why}. Leave it trainable "
        'for accel.prepare and freeze it right afterwards, or use engine="ddp".'
    )
