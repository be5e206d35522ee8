"""The one definition of each optimizer."""

from accel.optim.bert_adam import BertAdam
from accel.optim.lamb import Lamb

__all__ = ["BertAdam", "Lamb"]
