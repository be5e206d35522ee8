"""How a simulated card's capabilities differ from the real one's."""

from collections.abc import Mapping
from dataclasses import replace

from accel.backends.capabilities import Capabilities
from accel.backends.optimizer_kernels import optimizer_kernel


def simulated(real: Capabilities, software: str, unsupported_engines: Mapping[str, str]) -> Capabilities:
    """`software` says what runs above the kernels: the vendor's own, or a stand-in."""
    return replace(
        real,
        hardware=f"{real.hardware} (simulated on the CPU)",
        # No precision is faster than fp32 here.
        native_bf16=False,
        native_fp16=False,
        tf32=False,
        # Those of apex and DeepSpeed are compiled for the card.
        optimizer_kernels=tuple(
            name for name in real.optimizer_kernels if optimizer_kernel(name).library in ("torch", "backend")
        ),
        unsupported_engines={"apex-ddp": "apex's kernels are compiled for a real GPU", **unsupported_engines},
        shared_device=True,
        compile=True,
        simulated=True,
        simulation=software,
    )
