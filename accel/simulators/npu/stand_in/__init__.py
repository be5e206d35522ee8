"""A stand-in for torch_npu, written in Python, for machines that cannot run the real one."""
