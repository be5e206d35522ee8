import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accel import AccelError
from accel.launchers.cli import main
from accel.launchers.processes import job
from accel.testing import run_ranks
from tests.cli.support import ROOT, environment, free_port, is_gone, losses, spawn, wait_for

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from accel.backends.ranks import current_ranks
ranks = current_ranks()
rank = ranks.rank
def report(*values):
    Path(f"draft-{rank}").write_text(json.dumps(values))
    os.rename(f"draft-{rank}", f"report-{rank}")
def meet():
    while len(list(Path().glob("report-*"))) < ranks.world_size:
        time.sleep(0.01)
"""
# Ignores SIGTERM, and so does a child of its own.
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
report(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
meet()
"""


def script(*parts):
    Path("script.py").write_text("".join(map(textwrap.dedent, (PRELUDE, *parts))))
    return "script.py"


def reports():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("report-*"))]


def wait_until_all_are_gone():
    wait_for(lambda: all(is_gone(pid) for pids in reports() for pid in pids), 30)


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr("accel.launchers.processes.agent.GRACE_SECONDS", 0.5)


def test_each_rank_gets_its_place_its_threads_and_the_arguments_as_typed(command, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(job, "usable_cores", lambda: 14)
    monkeypatch.setattr(job.psutil, "cpu_count", lambda logical: 64)
    typed = ["--nproc", "9", "$$5 ${local_rank}; x", "", "-m"]
    body = "report(*vars(ranks).values(), os.environ['OMP_NUM_THREADS'], __name__, sys.argv[1:])"
    assert command("launch", "--nproc", 3, script(body), *typed).code == 0
    assert reports() == [[rank, 3, rank, 3, "4", "__main__", typed] for rank in range(3)]
    assert "OMP_NUM_THREADS" not in os.environ
    assert command("launch", "-m", "script", "x").code == 0
    assert reports()[0] == [0, 1, 0, 1, "14", "__main__", ["x"]]


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ("raise ValueError('the first')", 1, "ValueError: the first"),
        ("sys.exit(7)", 7, "rank 1 exited with code 7"),
        ("os._exit(5)", 5, "rank 1 exited with code 5"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 was ended by signal 9"),
    ],
)
def test_when_one_rank_dies_all_end_and_its_error_is_the_one_shown(command, fault, code, said):
    body = f"""
    if rank == 1:
        {fault}
    time.sleep(0.2 if rank == 0 else 600)
    raise RuntimeError("a consequence")
    """
    result = command("launch", "--nproc", 3, script(STUBBORN, body))
    assert result.code == code
    assert result.err.count(said) == 1 and "consequence" not in result.err and "runpy" not in result.err
    wait_until_all_are_gone()


def test_a_mistake_on_every_rank_is_said_once_and_not_retried(command):
    result = command("launch", "--nproc", 3, "--max-restarts", 2, "-m", "accel", "train", "--steps", 0)
    assert result.code == 2 and result.err.startswith("accel: error: --steps") and result.err.count("\n") == 1


def test_restarts_are_counted(command):
    flaky = script("sys.exit(rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] != '2')")
    assert command("launch", "--nproc", 2, "--max-restarts", 1, flaky).code == 1
    result = command("launch", "--nproc", 2, "--max-restarts", 2, flaky)
    assert result.code == 0 and "restart 2 of 2" in result.err


def test_nothing_stays_behind_a_launcher_that_is_killed(tmp_path):
    (tmp_path / "scratch").mkdir()
    launcher = spawn(
        "launch", "--nproc", 2, script(STUBBORN, "time.sleep(600)"), TMPDIR=str(tmp_path / "scratch")
    )
    try:
        wait_for(lambda: len(reports()) == 2)
        assert list(Path("scratch").glob("accel-job-*"))
    finally:
        launcher.kill()
    wait_until_all_are_gone()
    wait_for(lambda: not list(Path("scratch").glob("accel-job-*")), 30)
    launcher.communicate()


def test_visible_devices_are_left_for_local_ranks_to_index(command, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    body = """
    from accel import get_accelerator
    from accel.parallel import world
    hw = get_accelerator()
    hw.capabilities = type(hw.capabilities)(**{**vars(hw.capabilities), "shared_device": False})
    hw.device_count, chosen = lambda: 2, []
    hw.set_device = chosen.append
    world.join(hw)
    report(os.environ["ASCEND_RT_VISIBLE_DEVICES"], chosen, world.gather_objects(rank))
    """
    assert command("launch", "--nproc", 2, script(body)).code == 0
    assert reports() == [["4,6", [0], [0, 1]], ["4,6", [1], [0, 1]]]


def test_a_collective_just_before_exit_does_not_abort_the_job(command):
    body = """
    import torch, accel
    engine = accel.prepare(torch.nn.Linear(2, 2), backend="cpu")
    # gloo's thread then gets the GIL only when it is given up.
    sys.setswitchinterval(10)
    engine.gather(torch.ones(2))
    """
    assert command("launch", "--nproc", 2, script(body)).code == 0


def test_redirect_cuda_runs_a_cuda_script_and_lists_what_it_redirected(command):
    result = command(
        "launch", "--redirect-cuda", script("import torch; report(torch.ones(2).cuda().sum().item())")
    )
    assert result.code == 0 and reports() == [[2.0]] and "cuda" in result.err


def be_a_machine(words):
    """Each of `run_ranks`' processes plays one machine's launcher."""
    node = os.environ["RANK"]
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    where = ["--nnodes", "2", "--node-rank", node, "--master-addr", "127.0.0.1"]
    return main([words[0], *where, "--master-port", os.environ["MASTER_PORT"], *words[1:]])


def test_two_machines_on_loopback_train_one_model(train, recipe):
    train("alone", "--precision", "fp32")
    assert run_ranks(be_a_machine, 2, [*recipe, "--precision", "fp32", "--out", "both"], join=False) == [0, 0]
    assert json.loads(Path("both/plan.json").read_text())["world_size"] == 2
    assert losses("both") == pytest.approx(losses("alone"), rel=1e-4)


def test_a_failure_on_one_machine_restarts_and_then_ends_the_other(capfd):
    body = """
    report(os.getpid())
    meet()
    if rank == 3:
        raise ValueError("attempt " + os.environ["TORCHELASTIC_RESTART_COUNT"])
    time.sleep(600)
    """
    words = ["launch", "--nproc", "2", "--max-restarts", "1", script(body)]
    assert run_ranks(be_a_machine, 2, words, join=False) == [1, 1]
    assert capfd.readouterr().err.count("ValueError: attempt 1") == 2  # Once on each machine's terminal.
    wait_until_all_are_gone()


def test_a_machine_that_vanishes_ends_the_job(command, monkeypatch):
    monkeypatch.setattr("accel.launchers.processes.agent.SILENCE_SECONDS", 2)
    vanishing = script(STUBBORN, "rank == 1 and os.kill(os.getppid(), 9); time.sleep(600)")
    words = [
        "launch",
        "--nproc",
        1,
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    other = spawn(*words, "--node-rank", 1, vanishing)
    try:
        result = command(*words, "--node-rank", 0, vanishing)
    finally:
        other.kill()
        other.communicate()
    assert result.code == 1 and "machine 1 has been silent" in result.err
    wait_until_all_are_gone()


@pytest.fixture
def fake_ssh(tmp_path, monkeypatch):
    """Like ssh, it gives its last argument to a shell in another folder. It connects to nothing."""
    ssh = tmp_path / "bin/ssh"
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/sh\n[ "$3" = second ] || exit 255\ncd / && unset PYTHONPATH && exec sh -c "$4"\n')
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{ssh.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(job, "address_towards", lambda host: "127.0.0.1")


def test_a_host_file_starts_every_machine_and_signals_reach_them(fake_ssh):
    Path("hosts").write_text("127.0.0.1 slots=1\nsecond slots=2\n")
    body = """
    signal.signal(signal.SIGTERM, lambda *args: sys.exit(report("stopped", ranks.local_rank, sys.argv[1])))
    report()
    time.sleep(600)
    """
    typed = "a b'; $(touch hacked)"
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    head = spawn("launch", "--hostfile", "hosts", *where, script(body), typed)
    try:
        wait_for(lambda: len(reports()) == 3 or head.poll() is not None)
        head.send_signal(signal.SIGTERM)
        assert head.communicate(timeout=60)[1] == "" and head.returncode == 0
    finally:
        head.kill()
    assert reports() == [["stopped", local_rank, typed] for local_rank in (0, 0, 1)]


def test_a_machine_that_ssh_cannot_reach_is_named(command, fake_ssh):
    Path("hosts").write_text("127.0.0.1 slots=1\nthird slots=1\n")
    result = command("launch", "--hostfile", "hosts", "--master-port", free_port(), script())
    assert result.code == 2 and "ssh to third failed" in result.err


def test_a_dry_run_starts_nothing(command, recipe):
    Path("hosts").write_bytes("\ufeff# ours\r\nme@gpu-1 slots=8\r\n\r\ngpu-2\tslots=4 # old\r\n".encode())
    lines = command("launch", "--hostfile", "hosts", "--dry-run", script("report()")).out.splitlines()
    assert lines[0] == "processes: 12; machines: 2; they meet on gpu-1 at 29500"
    assert [shlex.split(line)[3] for line in lines[1:]] == ["me@gpu-1", "gpu-2"]
    assert "--nproc 4 --nnodes 2 --node-rank 1 --master-addr gpu-1" in lines[2]
    second = command(*recipe, "--hostfile", "hosts", "--node-rank", 1, "--dry-run", "--out", "run").out
    assert [line.split()[0] for line in second.splitlines()[1:]] == [f"RANK={rank}" for rank in range(8, 12)]
    assert sorted(os.listdir()) == ["hosts", "script.py"]


def test_mpichs_form_gives_slots_and_an_ipv6_address_does_not():
    Path("hosts").write_text("gpu-1:4\nme@10.0.0.2 : 8 # new\nfd00::4\nfd00::5 slots=2\n")
    assert job.read_hostfile("hosts") == [("gpu-1", 4), ("me@10.0.0.2", 8), ("fd00::4", None), ("fd00::5", 2)]


@pytest.mark.parametrize("first", ["localhost", "me@127.0.1.1", "::1"])
def test_other_machines_are_not_told_to_meet_on_localhost(command, monkeypatch, first):
    monkeypatch.setattr(job, "address_towards", {"gpu-2": "10.0.0.1"}.get)
    words = ["launch", "--hostfile", "hosts", "--dry-run"]
    for other, address in (("gpu-2", "10.0.0.1"), ("an-ssh-alias", socket.gethostname())):
        Path("hosts").write_text(f"{first} slots=1\n{other} slots=1\n")
        assert f"--node-rank 1 --master-addr {address} " in command(*words, script()).out
    assert "--master-addr" in command(*words, "--node-rank", 1, script()).err


def test_the_toolkits_variables_go_to_other_machines_and_secrets_do_not(command, monkeypatch):
    passed = ["ASCEND_OPP_PATH", "LD_LIBRARY_PATH", "PATH", "PYTORCH_NPU_ALLOC_CONF", "TOOLCHAIN_HOME"]
    kept = ["ASCEND_API_KEY", "HF_TOKEN", "PATH_TO_NOTES"]
    for name in passed + kept:
        monkeypatch.setenv(name, "/a b")
    Path("hosts").write_text("gpu-1:1\ngpu-2:1\n")
    line = command("launch", "--hostfile", "hosts", "--dry-run", script()).out.splitlines()[-1]
    words = shlex.split(shlex.split(line)[-1])
    assert [name for name in passed + kept if f"{name}=/a b" in words] == passed


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("a slots=2\nb slots=two", "line 2"),
        ("-oProxyCommand=x slots=1", "line 1"),
        ("a slots=0", "line 1"),
        ("a:0", "line 1"),
        ("a:four", "line 1"),
        ("a:22 slots=4", "line 1"),
        ("a slots=1\na slots=1", "named twice"),
        ("# nobody", "names no machine"),
    ],
)
def test_a_bad_host_file_is_refused_by_line(command, content, said):
    Path("hosts").write_text(content)
    result = command("launch", "--hostfile", "hosts", "--dry-run", script())
    assert result.code == 2 and said in result.err


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(["a", "b.c", " ", "slots=", "2", "0", ":", "-", "#", "\n", ";", "é", "$("])).map(
        "".join
    )
)
def test_a_host_file_gives_plain_names_or_a_message(content):
    Path("hosts").write_text(content, "utf-8")
    try:
        hosts = job.read_hostfile("hosts")
    except AccelError as error:
        assert "hosts" in str(error)
    else:
        assert all(shlex.quote(name) == name and name[0] != "-" and slots != 0 for name, slots in hosts)


OTHER_LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    # The program that the `deepspeed` command runs on each machine; the world is {"localhost": [0, 1]}.
    "deepspeed": "python -m deepspeed.launcher.launch "
    "--world_info eyJsb2NhbGhvc3QiOiBbMCwgMV19 --master_port {port}",
    "mpirun": "mpirun --allow-run-as-root --oversubscribe -n 2 python",
}


@pytest.mark.parametrize("name", OTHER_LAUNCHERS)
def test_a_script_finds_its_rank_under_other_launchers(name):
    if name == "mpirun" and not shutil.which("ompi_info"):
        pytest.skip("needs Open MPI")
    words = OTHER_LAUNCHERS[name].format(port=free_port()).split()
    words = [sys.executable if word == "python" else word for word in words]
    body = """
    from accel.launchers.flags import parse
    parse([*sys.argv[1:], "train"])
    report(*vars(ranks).values())
    """
    done = subprocess.run([*words, script(body)], env=environment(DS_ACCELERATOR="cpu"), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert reports() == [[0, 2, 0, 2], [1, 2, 1, 2]]


def train_under_srun(words):
    rank = os.environ["RANK"]
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_NTASKS="2", SLURM_STEP_TASKS_PER_NODE="2")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank)
    return main([*words, "--nproc", "3"]), main(words), "mpi4py" in sys.modules


def test_train_joins_a_job_described_by_sruns_variables(recipe):
    assert run_ranks(train_under_srun, 2, [*recipe, "--out", "run"], join=False) == [(2, 0, False)] * 2
    assert json.loads(Path("run/plan.json").read_text())["world_size"] == 2
