from apex.parallel.distributed import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
