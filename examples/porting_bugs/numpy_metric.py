"""NumPy reads only host memory. Fix: .cpu().numpy()."""

import numpy
import torch

import accel

hw = accel.get_accelerator()
predictions = torch.randn(4, 3, device=hw.device).argmax(1)
accuracy = numpy.mean(predictions.numpy() == [0, 2, 1, 1])  # breaks: numpy
