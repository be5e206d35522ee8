"""Putting a function in front of a kernel that is already there."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from accel.simulators.operators import on_host
from accel.simulators.vendor_driver import VendorDriver

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """After a graph break, `torch.compile` would trace it and whatever it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def wrap(driver: VendorDriver, qualified: str, function: Callable[..., Any], key: str | None = None) -> None:
    """`function` gets the former kernel, then the arguments. `key` is the device's unless given."""
    key = key or driver.key
    former = torch.library.get_kernel(qualified, key).call_boxed

    @untraced
    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with on_host():
            return function(partial(former, keys), *args, **kwargs)

    driver.replace(qualified, run, key, with_keyset=True)
