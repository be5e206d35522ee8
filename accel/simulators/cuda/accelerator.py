"""The real `cuda` adapter, on a simulated card."""

import torch

from accel.backends.cuda import CudaAccelerator
from accel.simulators.capabilities import simulated


class SimulatedCudaAccelerator(CudaAccelerator):
    name = "sim-cuda"
    # Liger's kernels use parts of Triton that its interpreter lacks.
    _runs_triton = False

    def __init__(self) -> None:
        super().__init__()
        self.capabilities = simulated(
            self.capabilities, f"the real CUDA build of torch {torch.__version__}", {}
        )
