"""Cards that compute on the host: one core, and a driver for each vendor in `cuda/` and `npu/`.

This module, `startup` and each driver's `__init__` run before torch is imported, so they must not import it.
"""
