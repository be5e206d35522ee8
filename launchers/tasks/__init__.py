"""What a run learns: each task turns a dataset into batches, a loss and final figures."""

from accel.errors import SettingsError
from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.base import LossFunction, Task
from accel.launchers.tasks.chat import Chat
from accel.launchers.tasks.labelled import Classify, Regress
from accel.launchers.tasks.lm import NextToken
from accel.launchers.tasks.masked import MaskedTokens, Pretrain
from accel.launchers.tasks.multitask import Multitask

__all__ = ["Task", "build_task"]

_TASKS: dict[str, type[Task]] = {
    "lm": NextToken,
    "chat": Chat,
    "mlm": MaskedTokens,
    "pretrain": Pretrain,
    "classify": Classify,
    "regress": Regress,
    "multitask": Multitask,
}


def build_task(
    data: Dataset,
    seq_len: int,
    seed: int,
    *,
    separate_documents: bool = False,
    loss_fn: LossFunction | None = None,
) -> Task:
    """`loss_fn` takes the place of `model(**batch)`, for a model that is called in another way."""
    if separate_documents and data.task != "lm":
        raise SettingsError(
            f"--separate-documents is for the task lm, whose rows are cut from running text, and not for "
            f"{data.task}. Leave it out."
        )
    task = (
        NextToken(data, seq_len, seed, True) if separate_documents else _TASKS[data.task](data, seq_len, seed)
    )
    task.call_model = loss_fn
    return task
