"""What a run learns: each task turns a dataset into batches, a loss and final figures."""

from accel.launchers.data.dataset import Dataset
from accel.launchers.tasks.base import Task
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


def build_task(data: Dataset, seq_len: int, seed: int) -> Task:
    return _TASKS[data.task](data, seq_len, seed)
