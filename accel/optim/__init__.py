"""The one definition of each update rule."""

from accel.optim.bert_adam import BertAdam
from accel.optim.lamb import Lamb

__all__ = ["BertAdam", "Lamb"]
