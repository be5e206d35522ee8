"""NumPy's default is float64, which the card lacks. Fix: .float() before the move."""

import numpy
import torch

import accel

hw = accel.get_accelerator()
angles = numpy.outer(numpy.arange(8), 1e-4 ** numpy.linspace(0, 1, 4))
table = torch.from_numpy(numpy.sin(angles)).to(hw.device)  # breaks: float64
