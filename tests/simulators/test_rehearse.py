"""`accel rehearse` on a simulator, against scripts whose faults are marked in their source."""

import re
from functools import partial

import pytest

from tests.rehearsal import support
from tests.rehearsal.support import SCRIPTS, line_of
from tests.simulators.test_gallery import SCRIPTS as GALLERY

# A card raises nothing at these lines, so only a comparison finds them.
SILENT = {"mask_polarity": "out = npu_fusion_attention", "overflow_check_by_inf": ".backward()"}
NEEDS_THE_VENDORS_KERNELS = {"host-fallback", "math-attention"}


@pytest.fixture
def rehearse(hw, capfd, tmp_path):
    return partial(support.rehearse, capfd, tmp_path, "--on", hw.name)


@pytest.mark.parametrize("script", GALLERY, ids=lambda script: script.stem)
def test_each_porting_bug_is_reported_at_its_line(npu, rehearse, script, monkeypatch, tmp_path):
    if "stand-in" in npu.capabilities.simulation and script.stem not in SILENT:
        pytest.skip("runs on the real torch_npu: make test-vendors")
    source = script.read_text()
    for name, value in re.findall(r"(ACCEL_SIM_\w+)=(\w+)", source):
        monkeypatch.setenv(name, value)
    rule = re.search(r"# breaks: (.+)", source)[1].replace("own check", "error")
    # Recording leaves out the CPU's run, which most of these do not need.
    alone = [] if rule in ("error", "cuda") else ["--record", tmp_path / "recording"]
    report = rehearse(*alone, script)
    found = [each for each in report.findings if (each["backend"], each["file"]) == ("sim-npu", str(script))]
    assert report.code == 1
    assert ("breaks", rule, line_of(script, "# breaks")) in [(f["kind"], f["rule"], f["line"]) for f in found]
    if script.stem in SILENT:
        assert ("differs", line_of(script, SILENT[script.stem])) in [(f["kind"], f["line"]) for f in found]


@pytest.mark.parametrize("name", ["five_faults", "unusual"])
def test_one_run_finds_every_planted_fault_and_nothing_else(hw, rehearse, name):
    script = SCRIPTS / f"{name}.py"
    marks = [re.search(r"# ([\w-]+): (.+)", line) for line in script.read_text().splitlines()]
    planted = {(mark[1], line) for line, mark in enumerate(marks, 1) if mark and hw.name in mark[2]}
    if "stand-in" in hw.capabilities.simulation:
        planted = {(rule, line) for rule, line in planted if rule not in NEEDS_THE_VENDORS_KERNELS}
    report = rehearse("--steps", 2, script)
    assert report.code == 1
    assert {(each["rule"], each["line"]) for each in report.findings} == planted
    assert [each["count"] for each in report.findings if each["rule"] == "host-wait"] == [2]
    assert (
        report.out.index("Breaks")
        < report.out.index("Computes differently")
        < report.out.index("Will be slow")
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_random_draws_rounding_and_a_loss_scalers_overflows_raise_no_alarm(real, rehearse, dtype):
    report = rehearse("--steps", 3, SCRIPTS / "sound.py", dtype, -1)
    assert (report.code, [each for each in report.findings if each["rule"] != "loss-scale"]) == (0, [])
    card = report.backends[1]
    assert (card["ending"], card["steps"]) == ("steps", 3)
    assert card["values_compared"] > 50 and card["peak_memory"] > 0
    assert len(report.out.splitlines()) < 16


def test_a_fault_in_one_layers_backward_pass_is_found_from_a_recording(rehearse, tmp_path):
    script, recording = SCRIPTS / "sound.py", tmp_path / "cpu.jsonl"
    assert rehearse("--on", "cpu", "--steps", 1, "--record", recording, script, "float32", -1).code == 0
    report = rehearse("--against", recording, script, "float32", 1)
    (finding,) = report.findings
    assert (report.code, finding["kind"]) == (1, "differs")
    assert "Net.blocks.1" in finding["message"] and "gradient" in finding["message"]
    assert finding["line"] == line_of(script, "q, k, v = self.qkv") - 1


def test_ranks_that_agree_are_compared_and_a_stray_collective_is_reported_instead_of_hanging(
    real, rehearse, tmp_path
):
    script, recording = SCRIPTS / "ranks.py", tmp_path / "cpu.jsonl"
    report = rehearse("--on", "cpu", "--nproc", 2, "--record", recording, script, -1)
    assert (report.code, report.findings) == (0, [])
    report = rehearse("--against", recording, script, 1)
    assert [(each["rule"], each["line"]) for each in report.findings] == [
        ("collectives", line_of(script, "# stray"))
    ]
    assert report.code == 1 and report.backends[0]["values_compared"] > 10
