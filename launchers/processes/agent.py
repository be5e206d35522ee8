"""One machine's share of a job, on torch's elastic agent.

torch assigns the ranks, starts them and restarts them. This subclass decides when a job has failed, which
error came first, and how signals reach the ranks. It tells other machines through the rendezvous store.
"""

import json
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import Popen, TimeoutExpired

from torch.distributed import DistError, PrefixStore, Store
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from accel.backends.network import choose_interface
from accel.errors import SettingsError
from accel.launchers.processes.heartbeat import FOLDER_VARIABLE
from accel.launchers.processes.job import Job
from accel.launchers.processes.rank import ATTEMPT_VARIABLE, Failure, python_arguments, recorded_failures
from accel.launchers.processes.reaper import Reaper, signal_groups
from accel.launchers.processes.signals import handling
from accel.launchers.processes.watchdog import Watchdog

JOIN_SECONDS = 600
# Between SIGTERM and SIGKILL, once another rank has failed.
GRACE_SECONDS = 3
# A machine whose launcher has been silent for this long is lost.
SILENCE_SECONDS = 30
HANG_CODE = 124  # As `timeout` exits.
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def run_node(job: Job) -> Failure | None:
    """Run this machine's ranks to the end, and return the job's first failure."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in [*logging.root.manager.loggerDict]:
        if name.startswith("torch.distributed.elastic."):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    reaper = Reaper()
    try:
        agent = _Agent(job, reaper)
        # Only to put the caller's handlers back: the agent sets its own.
        with handling(_FORWARDED, signal.SIG_DFL):
            agent.run()
        return agent.failure
    except SignalException as stop:
        return Failure(time.time(), 128 + stop.sigval, "accel: interrupted")
    except DistError as error:
        raise SettingsError(
            f"The machines could not meet at {job.master_addr}:{job.master_port}: "
            f"{str(error).splitlines()[0]}. Check --master-addr, choose a free --master-port, "
            "and start every --node-rank."
        ) from None
    finally:
        reaper.close()


class _Rendezvous(StaticTCPRendezvous):
    """Gives each attempt fresh keys and its ranks a store of their own, so a restart reads nothing stale."""

    attempts = 0

    @property
    def use_agent_store(self) -> bool:
        return False

    def next_rendezvous(self) -> RendezvousInfo:
        self.attempts += 1
        store = PrefixStore(f"attempt-{self.attempts}", super().next_rendezvous().store)
        # For scripts that make a process group themselves. The ranks inherit the choice.
        choose_interface(store, self.rank, self.world_size, self.master_addr)
        ranks_store = RendezvousStoreInfo.build(self.rank, store, local_addr=self.master_addr)
        return RendezvousInfo(store, self.rank, self.world_size, ranks_store)


class _Agent(LocalElasticAgent):
    def __init__(self, job: Job, reaper: Reaper) -> None:
        self.failure: Failure | None = None
        self._node, self._nodes = job.node_rank or 0, len(job.nodes)
        self._max_restarts = job.max_restarts
        self._reaper = reaper
        self._errors = reaper.folder / "errors"
        self._errors.mkdir()
        self._ranks: dict[int, Popen[str]] = {}
        self._signalled_at: float | None = None
        self._abort: Failure | None = None
        self._under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        arguments = python_arguments(self._errors, job.program, job.redirect_cuda)
        spec = WorkerSpec(
            role="default",
            local_world_size=job.nodes[self._node].nproc,
            entrypoint=sys.executable,
            # torch reads each argument as a template.
            args=tuple(argument.replace("$", "$$") for argument in arguments),
            rdzv_handler=_Rendezvous(
                job.master_addr, job.master_port, self._node, self._nodes, "accel", JOIN_SECONDS
            ),
            max_restarts=job.max_restarts,
            monitor_interval=0.05,
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=str(reaper.folder)), exit_barrier_timeout=5)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, int]:
        for record in self._errors.iterdir():
            record.unlink()
        self.failure, self._finished = None, False
        self._last_heartbeat = (-1, time.monotonic())
        os.environ[ATTEMPT_VARIABLE] = str(self._max_restarts - self._remaining_restarts)
        watched = Path(tempfile.mkdtemp(dir=self._reaper.folder))
        os.environ[FOLDER_VARIABLE] = str(watched)
        pids = super()._start_workers(worker_group)
        self._reaper.watch(pids.values())
        handlers = self._pcontext.subprocess_handlers  # type: ignore[union-attr]
        self._ranks = {
            worker.global_rank: handlers[worker.local_rank].proc for worker in worker_group.workers
        }
        self._watchdog = Watchdog(
            watched, {rank: own.pid for rank, own in self._ranks.items()}, self._nodes > 1
        )
        # torch's handlers kill the ranks after 30 seconds, which may be in the middle of their last save.
        for number in _FORWARDED:
            ignored = number == signal.SIGHUP and self._under_nohup
            signal.signal(number, signal.SIG_IGN if ignored else self._forward)
        return pids

    def _forward(self, number: int, frame: object) -> None:
        self._signalled_at = self._signalled_at or time.monotonic()
        # One key press can arrive twice. A later signal ends the job at once.
        if number != signal.SIGHUP and time.monotonic() - self._signalled_at > 1:
            self._abort = Failure(time.time(), 128 + number, "accel: interrupted")
        for process in self._ranks.values():
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)  # A stopped rank handles no signal.

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        failure = self._abort or self._local_failure() or self._hang()
        done = all(process.poll() == 0 for process in self._ranks.values())
        if self._nodes > 1:
            assert worker_group.store is not None
            failure, done = self._sync_with_other_nodes(worker_group.store, failure, done)
        if failure is None and not done:
            return RunResult(state=WorkerState.HEALTHY)
        self._end_ranks()
        if failure is None:
            return RunResult(state=WorkerState.SUCCEEDED, return_values=dict.fromkeys(self._ranks))
        self.failure = failure
        # A restart would repeat a user's mistake (exit code 2), or undo an interrupt.
        if failure.code in (2, 130) or self._signalled_at:
            self._remaining_restarts = 0
        if self._remaining_restarts:
            attempt = self._max_restarts - self._remaining_restarts + 1
            print(f"{failure.message}\naccel: restart {attempt} of {self._max_restarts}.", file=sys.stderr)
        return RunResult(state=WorkerState.FAILED)

    def _local_failure(self) -> Failure | None:
        """A rank that died without recording an error is the cause. The others only lost their connection."""
        codes = {rank: process.poll() for rank, process in self._ranks.items()}
        for rank, code in codes.items():
            if code and not Path(self._errors, f"{rank}.json").exists():
                if code > 0:
                    return Failure(0, code, f"accel: rank {rank} exited with code {code}.")
                cause = (
                    " If nobody sent it, the machine ran out of memory." if -code == signal.SIGKILL else ""
                )
                ended = f"accel: rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{cause}"
                return Failure(0, 128 - code, ended)
        recorded = recorded_failures(self._errors)
        if not recorded:
            return None
        # A killed rank's sockets close a moment before it can be seen to have ended.
        return recorded[0] if time.time() - recorded[0].time > 0.3 or all(codes.values()) else None

    def _hang(self) -> Failure | None:
        verdict = self._watchdog.verdict()
        return Failure(time.time(), HANG_CODE, verdict) if verdict else None

    def _sync_with_other_nodes(
        self, store: Store, failure: Failure | None, done: bool
    ) -> tuple[Failure | None, bool]:
        """Share this machine's state, and learn the job's."""
        try:
            if done and not self._finished:
                self._finished = True
                store.add("finished", 1)
            if store.add("finished", 0) == self._nodes:
                return None, True
            failure = failure or self._silent_neighbour(store)
            if failure is None and not store.check(["failure"]):
                return None, False
            first = store.compare_set("failure", "", failure.to_json()) if failure else store.get("failure")
            failure = Failure(**json.loads(first))
            store.add("informed", 1)
            # The store ends with machine 0's launcher.
            if self._node == 0:
                _wait_until(lambda: store.add("informed", 0) == self._nodes)
            return failure, False
        except DistError:
            self._remaining_restarts = 0
            return failure or Failure(time.time(), 1, "accel: lost the launcher on machine 0."), False

    def _silent_neighbour(self, store: Store) -> Failure | None:
        neighbour = (self._node + 1) % self._nodes
        store.add(f"heartbeat-{self._node}", 1)
        beats = store.add(f"heartbeat-{neighbour}", 0)
        if beats != self._last_heartbeat[0]:
            self._last_heartbeat = (beats, time.monotonic())
        if time.monotonic() - self._last_heartbeat[1] < SILENCE_SECONDS:
            return None
        return Failure(time.time(), 1, f"accel: machine {neighbour} has been silent for {SILENCE_SECONDS} s.")

    def _end_ranks(self) -> None:
        """Each rank leads a process group, which also holds whatever it started."""
        groups = [process.pid for process in self._ranks.values()]
        signal_groups(groups, signal.SIGTERM)
        _wait_until(lambda: all(process.poll() is not None for process in self._ranks.values()))
        signal_groups(groups, signal.SIGKILL)
        for process in self._ranks.values():
            with suppress(TimeoutExpired):
                process.wait(GRACE_SECONDS)
        self._reaper.watch([])


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
