"""What the stubs' NCCL and HCCL functions do: the same collective through gloo, finished before it returns.

The vendor's own process group runs above this. Each argument arrives as a number: an address, a count, or a
value of one of the vendor's enumerations.
"""

import atexit
import ctypes
import os
import socket
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from accel.backends.ranks import ranks_from
from accel.simulators import rules
from accel.simulators.card import CARD
from accel.simulators.operators import HOST, on_host

# Both vendors number these alike. The next number is NCCL's mean.
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN)
_MEAN = len(_REDUCTIONS)
_NO_COLOR = -1
_ID_BYTES = 128


class _Batch(threading.local):
    """Receives that wait for the end of an NCCL group, in which a later send may be what the peer needs."""

    def __init__(self) -> None:
        self.depth = 0
        self.receives: list[Any] = []


class Collectives:
    context = on_host

    def __init__(self, dtypes: Mapping[int, torch.dtype]) -> None:
        self._dtypes = dtypes
        # A communicator is its place here, plus one.
        self._groups: list[Any] = []
        self._factors: list[float] = []
        self._sends: list[Any] = []
        self._to_self: list[Tensor] = []
        self._batch = _Batch()
        atexit.register(self._finish_sends)

    def new_id(self, address: int) -> None:
        text = _new_id().encode() + b"\0"
        ctypes.memmove(address, text, len(text))

    def join(self, handle: int, size: int, id_address: int, rank: int, device: int) -> None:
        CARD.check_index(device)
        ctypes.c_int64.from_address(handle).value = self._join(
            ctypes.string_at(id_address).decode(), rank, size
        )

    def split(self, comm: int, color: int, key: int, handle: int) -> None:
        group = self._group(comm)
        own = torch.tensor([color, key, group.rank(), *_new_id().encode().ljust(_ID_BYTES)], device=HOST)
        members = sorted(row for row in self._all_gather(group, own).tolist() if row[0] == color)
        joined = 0
        if color != _NO_COLOR:
            joined = self._join(
                bytes(members[0][3:]).decode().strip(), members.index(own.tolist()), len(members)
            )
        ctypes.c_int64.from_address(handle).value = joined

    def write_size(self, comm: int, address: int) -> None:
        ctypes.c_int.from_address(address).value = self._group(comm).size()

    def write_rank(self, comm: int, address: int) -> None:
        ctypes.c_int.from_address(address).value = self._group(comm).rank()

    def new_scaled_sum(self, handle: int, address: int, dtype: int) -> None:
        factor = self._values(address, 1, dtype).item()
        if factor not in self._factors:
            self._factors.append(factor)
        ctypes.c_int.from_address(handle).value = _MEAN + 1 + self._factors.index(factor)

    def reduce(
        self, comm: int, source: int, target: int, count: int, dtype: int, how: int, root: int | None = None
    ) -> None:
        group = self._group(comm)
        total = self._reduced(group, self._values(source, count, dtype), how)
        if root in (None, group.rank()):
            self._values(target, count, dtype).copy_(total)

    def reduce_scatter(self, comm: int, source: int, target: int, count: int, dtype: int, how: int) -> None:
        group = self._group(comm)
        total = self._reduced(group, self._values(source, count * group.size(), dtype), how)
        self._values(target, count, dtype).copy_(total.view(group.size(), count)[group.rank()])

    def broadcast(self, comm: int, source: int, target: int, count: int, dtype: int, root: int) -> None:
        group, data = self._group(comm), self._bytes(target, count, dtype)
        if group.rank() == root and source != target:
            data.copy_(self._bytes(source, count, dtype))
        group.broadcast(data, root).wait()

    def gather(
        self, comm: int, source: int, target: int, count: int, dtype: int, root: int | None = None
    ) -> None:
        group = self._group(comm)
        gathered = self._all_gather(group, self._bytes(source, count, dtype))
        if root in (None, group.rank()):
            self._bytes(target, count * group.size(), dtype).copy_(gathered.flatten())

    def scatter(self, comm: int, source: int, target: int, count: int, dtype: int, root: int) -> None:
        group, own = self._group(comm), self._bytes(target, count, dtype)
        whole = own.new_empty(group.size(), len(own))
        if group.rank() == root:
            whole.view(-1).copy_(self._bytes(source, count * group.size(), dtype))
        group.broadcast(whole, root).wait()
        own.copy_(whole[group.rank()])

    def all_to_all(self, comm: int, source: int, target: int, count: int, dtype: int) -> None:
        size = self._group(comm).size()
        counts, starts = [count] * size, [count * peer for peer in range(size)]
        self._exchange(comm, source, counts, starts, target, counts, starts, dtype)

    def uneven_all_to_all(
        self,
        comm: int,
        source: int,
        sent: int,
        sent_at: int,
        target: int,
        taken: int,
        taken_at: int,
        dtype: int,
    ) -> None:
        """Each of the four tables is the address of one number for each rank."""
        read = (ctypes.c_int64 * self._group(comm).size()).from_address
        self._exchange(
            comm, source, read(sent)[:], read(sent_at)[:], target, read(taken)[:], read(taken_at)[:], dtype
        )

    def send(self, comm: int, source: int, count: int, dtype: int, peer: int) -> None:
        """It does not wait for the peer, who may be sending too."""
        group, data = self._group(comm), self._bytes(source, count, dtype).clone()
        if peer == group.rank():
            self._to_self.append(data)
        elif count:
            sending = threading.Thread(target=_wait_quietly, args=(group.send([data], peer, 0),), daemon=True)
            sending.start()
            self._sends = [*filter(threading.Thread.is_alive, self._sends), sending]

    def receive(self, comm: int, target: int, count: int, dtype: int, peer: int) -> None:
        self.start_batch()
        self._batch.receives.append((self._group(comm), self._bytes(target, count, dtype), peer))
        self.end_batch()

    def start_batch(self) -> None:
        self._batch.depth += 1

    def end_batch(self) -> None:
        self._batch.depth -= 1
        while self._batch.receives and not self._batch.depth:
            group, data, peer = self._batch.receives.pop(0)
            if peer == group.rank():
                data.copy_(self._to_self.pop(0))
            elif len(data):
                group.recv([data], peer, 0).wait()

    def _exchange(
        self,
        comm: int,
        source: int,
        sent: Sequence[int],
        sent_at: Sequence[int],
        target: int,
        taken: Sequence[int],
        taken_at: Sequence[int],
        dtype: int,
    ) -> None:
        width = self._dtype(dtype).itemsize
        self.start_batch()
        for peer in range(self._group(comm).size()):
            self.send(comm, source + sent_at[peer] * width, sent[peer], dtype, peer)
            self.receive(comm, target + taken_at[peer] * width, taken[peer], dtype, peer)
        self.end_batch()

    def _reduced(self, group: Any, values: Tensor, how: int) -> Tensor:
        wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.int64
        total = values.to(wide, copy=True)
        if how > _MEAN:
            total *= self._factors[how - _MEAN - 1]
        group.allreduce([total], _REDUCTIONS[how if how < _MEAN else 0]).wait()
        return total / group.size() if how == _MEAN else total

    def _all_gather(self, group: Any, own: Tensor) -> Tensor:
        gathered = own.new_empty(group.size(), len(own))
        group.allgather([list(gathered)], [own]).wait()
        return gathered

    def _join(self, unique_id: str, rank: int, size: int) -> int:
        host, port, name = unique_id.split()
        store = dist.PrefixStore(name, dist.TCPStore(host, int(port)))
        self._groups.append(dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout))
        return len(self._groups)

    def _group(self, comm: int) -> Any:
        return self._groups[comm - 1]

    def _dtype(self, code: int) -> torch.dtype:
        if code not in self._dtypes:
            raise rules.not_simulated(f"A collective in the vendor's data type number {code}")
        CARD.check_dtype(self._dtypes[code])
        return self._dtypes[code]

    def _bytes(self, address: int, count: int, dtype: int) -> Tensor:
        memory = torch._C._construct_storage_from_data_pointer(
            address, HOST, count * self._dtype(dtype).itemsize
        )
        return torch.empty(0, dtype=torch.uint8, device=HOST).set_(memory)

    def _values(self, address: int, count: int, dtype: int) -> Tensor:
        return self._bytes(address, count, dtype).view(self._dtype(dtype))

    def _finish_sends(self) -> None:
        for sending in self._sends:
            sending.join(timeout=60)


def _wait_quietly(work: Any) -> None:
    # A peer that has gone is reported by the next collective.
    with suppress(RuntimeError):
        work.wait()


def _new_id() -> str:
    store = _meeting_place()
    return f"{store.host} {store.port} {uuid.uuid4().hex}"


@cache
def _meeting_place() -> Any:
    """Where the members of this rank's communicators find each other. On one machine it is on loopback."""
    ranks = ranks_from(os.environ)
    alone = ranks.local_world_size == ranks.world_size
    listener = socket.create_server(("127.0.0.1" if alone else "", 0))
    host, port = "127.0.0.1" if alone else socket.gethostname(), listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
