"""`accel rehearse` on the CPU: its limits, its protection of files, and its words."""

import sys
from functools import partial

import psutil
import pytest

from accel.launchers.cli import main
from tests.rehearsal import support
from tests.rehearsal.support import SCRIPTS, line_of

OVERWRITES = """
import os, shutil, sys, torch
from safetensors.torch import save_file

assert open("data/rows.txt").read() == "rows"
torch.save(torch.ones(1), "best.pt")
assert torch.load("best.pt") == 1
save_file({"a": torch.ones(1)}, "best.safetensors")
open("log.txt", "a").write(" more")
assert open("log.txt").read() == "log more"
shutil.rmtree("data")
os.makedirs("new/folder")
torch.save(torch.ones(1), sys.argv[1])
"""


@pytest.fixture
def rehearse(capfd, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return partial(support.rehearse, capfd, tmp_path, "--on", "cpu")


@pytest.fixture
def script(rehearse, tmp_path):
    return tmp_path / "project" / "train.py"


@pytest.mark.parametrize("overlay", ["1", "0"])
def test_the_users_files_are_never_changed(rehearse, script, tmp_path, monkeypatch, overlay):
    monkeypatch.setenv("ACCEL_REHEARSE_OVERLAY", overlay)
    (script.parent / "data").mkdir()
    for name in ("best.pt", "best.safetensors", "log.txt", "data/rows.txt", "../elsewhere.pt"):
        (script.parent / name).write_text((script.parent / name).stem)
    script.write_text(OVERWRITES)

    def files():
        return {
            path: path.is_file() and path.read_bytes()
            for path in tmp_path.rglob("*")
            if path.suffix != ".json"
        }

    before = files()
    report = rehearse(script, tmp_path / "elsewhere.pt")
    assert files() == before and report.code == 0
    # Where the machine allows no overlay, the copy serves in both cases.
    refused = [("protected", line_of(script, "sys.argv"))] if "scratch copy" in report.notes[-1] else []
    assert [(each["rule"], each["line"]) for each in report.findings] == refused
    assert refused or overlay == "1"


def test_a_script_that_never_ends_is_stopped_with_all_that_it_started(rehearse, script):
    script.write_text(
        "import subprocess, sys, time\n"
        "subprocess.Popen([sys.executable, '-c', 'while 1: pass', __file__], start_new_session=True)\n"
        "while True: time.sleep(0.1)\n"
    )
    report = rehearse("--timeout", 1, script)
    assert [(each["kind"], each["rule"], each["line"]) for each in report.findings] == [
        ("not-simulated", "time", 3)
    ]
    assert "only partly rehearsed" in report.out
    assert not [
        each for each in psutil.process_iter(["cmdline"]) if str(script) in (each.info["cmdline"] or ())
    ]


def test_an_error_is_reported_at_its_line_and_its_text_stays_text(rehearse, script, tmp_path):
    script.write_text("\nraise ValueError('\\x1b[2J <img src=x> [a](b) `c` | *d*')\n")
    report = rehearse("--markdown", tmp_path / "report.md", script)
    assert report.code == 1 and "train.py:2" in report.out and "\x1b" not in report.out
    assert r"\<img src=x\> \[a\]\(b\) \`c\` \| \*d\*" in (tmp_path / "report.md").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_is_a_finding(rehearse, script):
    script.write_text("import os\nos.abort()\n")
    report = rehearse(script)
    assert report.code == 1 and "SIGABRT" in report.findings[0]["message"]


def test_a_process_that_the_script_spawns_is_watched_and_bounded(rehearse, script):
    script.write_text(
        "import torch\n"
        "def train(rank):\n"
        "    model = torch.nn.Linear(2, 1).cuda()\n"
        "    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "    while True:\n"
        "        (model(torch.ones(2).cuda()).half() * 0 + 300).square().backward()\n"
        "        optimizer.step()\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(train)\n"
    )
    report = rehearse("--steps", 2, script)
    assert (report.backends[0]["ending"], report.backends[0]["steps"]) == ("steps", 2)
    assert [(each["rule"], each["line"]) for each in report.findings] == [("fp16-overflow", 6)]


def test_a_collective_that_another_rank_never_reaches_is_reported(rehearse):
    report = rehearse("--nproc", 2, SCRIPTS / "ranks.py", 2)
    (finding,) = report.findings
    assert (
        finding["line"] == line_of(SCRIPTS / "ranks.py", "# stray") and "never reaches" in finding["message"]
    )


def test_a_script_that_does_not_repeat_itself_is_not_said_to_differ(rehearse, script, tmp_path):
    script.write_text("import torch\ntorch.seed()\ntorch.nn.Linear(9, 9)(torch.ones(9))\n")
    assert rehearse("--record", tmp_path / "first", script).code == 0
    report = rehearse("--against", tmp_path / "first", script)
    assert (report.code, [each["rule"] for each in report.findings]) == (0, ["unrepeatable"])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "Nothing to rehearse"),
        ("absent.py", "no script absent.py"),
        ("--on sim-npy train.py", "Did you mean 'sim-npu'"),
        ("--on cpu,sim-npu --record r train.py", "one backend"),
        ("--steps 0 train.py", "--steps must be above 0"),
        ("--timeout nan train.py", "--timeout must be above 0"),
        ("--nproc 99 train.py", "give --for"),
        ("--for 8xH100 --nproc 2 train.py", "Leave --nproc out"),
        ("--json train.py train.py", "would overwrite train.py"),
        ("--record best.pt train.py", "would overwrite best.pt"),
        ("--json no/folder.json train.py", "cannot write"),
        ("--against best.pt train.py", "is no recording"),
        ("--against absent train.py", "There is no recording"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(script, capfd, words, said):
    script.write_text("raise SystemExit(1)")
    script.with_name("best.pt").write_bytes(b"\x80\x04weights")
    assert main(["rehearse", *words.split()]) == 2
    assert said in capfd.readouterr().err
