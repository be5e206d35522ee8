"""What every backend must do, checked against answers worked out on the host."""

import time
import traceback
import warnings

import torch

from accel.backends import get_accelerator, kernel_checks
from accel.backends.base import Accelerator
from accel.testing.conformance import attention, device, kernels, training
from accel.testing.conformance.check import Check, Mismatch, NotApplicable
from accel.testing.conformance.report import Outcome, Report, describe_machine

__all__ = ["CHECKS", "Outcome", "Report", "check_backend", "run_check"]

CHECKS: tuple[Check, ...] = (*device.CHECKS, *attention.CHECKS, *kernels.CHECKS, *training.CHECKS)


def check_backend(hw: Accelerator, quick: bool = False) -> Report:
    """Run the conformance suite on a backend, as `accel doctor --check` does.

    A failed check is recorded in the report, and never raised. The checks reseed the random generators.

    Args:
        hw: The backend to check.
        quick: Run only the checks that need no training and no second process.

    Returns:
        A report, with `passed` and `failures`. `str(report)` is Markdown.

    Example:
        ```python
        import accel
        from accel.testing import check_backend

        report = check_backend(accel.get_accelerator(), quick=True)
        assert report.passed, str(report)
        ```
    """
    outcomes = tuple(run_check(check, hw) for check in CHECKS if check.quick or not quick)
    return Report(hw.name, hw.capabilities.simulated, describe_machine(hw), outcomes)


def run_check(check: Check, hw: Accelerator) -> Outcome:
    started = time.perf_counter()
    trace = ""
    # A wrong kernel must fail here, and not give way to the portable form.
    with warnings.catch_warnings(record=True) as caught, torch.enable_grad(), kernel_checks.unchecked():
        try:
            # Models and operations find their backend by device, and several may share the host's.
            get_accelerator(hw.name)
            status, detail = "passed", check.run(hw) or ""
        except NotApplicable as reason:
            status, detail = "skipped", str(reason)
        except Mismatch as error:
            status, detail = "failed", str(error)
        except Exception as error:  # The vendor's library may raise anything.
            status, detail, trace = "failed", f"{type(error).__name__}: {error}", traceback.format_exc()
    messages = tuple(dict.fromkeys(str(warning.message) for warning in caught))
    return Outcome(check.name, status, detail, time.perf_counter() - started, trace, messages)
