"""`accel rehearse --for`: against sums done by hand, and against the simulator's own peak on a small job."""

import json
import subprocess
import sys
import textwrap

import pytest
from markdown_it import MarkdownIt

from accel.errors import BackendError, SettingsError
from accel.launchers import cli
from accel.plan.hardware import machine_for
from accel.rehearsal.findings import Finding
from accel.rehearsal.full_size import rehearse_at_full_size
from accel.rehearsal.full_size.kinds import KINDS
from accel.rehearsal.full_size.picture import draw
from accel.rehearsal.full_size.report import FullSizeReport

START = """\
import os, sys, torch, accel, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
hw = accel.get_accelerator()
hw.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group(hw.process_group_backend())
"""
WIDTH, LAYERS, ROWS = 16384, 32, 4096
# 34 GB in fp32.
WEIGHTS = 4 * LAYERS * WIDTH**2
MODEL = f"nn.Sequential(*(nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range({LAYERS})))"


@pytest.fixture
def card(real):
    return "A100" if real.name == "sim-cuda" else "Ascend910B"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / "train.py").write_text(START + textwrap.dedent(body))
        return str(tmp_path / "train.py")

    return write


def rehearse(hardware, script, *arguments):
    return rehearse_at_full_size(hardware, [script, *arguments], steps=2, timeout=300)


def marked(script, mark):
    with open(script) as lines:
        return next(number for number, line in enumerate(lines, 1) if line.rstrip().endswith(f"# {mark}"))


def by_kind(report):
    return {row["kind"]: row for row in report["collectives"]}


def test_a_sharded_model_from_meta_has_the_figures_of_a_sum_by_hand(card, write):
    script = write(f"""
        with torch.device("meta"):
            model = {MODEL}
        for module in (*model, model):
            fully_shard(module)
        model.to_empty(device=hw.device)  # weights
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            loss = model(torch.randn({ROWS}, {WIDTH}, device=hw.device)).sum()  # activations
            loss.backward()
            optimizer.step()  # optimizer
            optimizer.zero_grad()
    """)
    result = rehearse(f"256x{card}", script)
    report = json.loads(json.dumps(result.to_json()))
    assert result.passed and report["findings"] == [] and report["steps"] == 2
    # Three products a layer, but the input of the first takes no gradient.
    assert report["flops"] == (3 * LAYERS - 1) * 2 * ROWS * WIDTH**2
    assert {kind: (row["bytes"], row["calls"], row["ranks"]) for kind, row in by_kind(report).items()} == {
        "all-gather": (2 * WEIGHTS, 2 * LAYERS, 256),
        "reduce-scatter": (WEIGHTS, LAYERS, 256),
    }
    peak = report["peak"]
    assert (peak["step"], peak["phase"]) == (2, "backward") and sum(peak["parts"].values()) == peak["bytes"]
    assert peak["parts"]["weights"] == WEIGHTS // 256 == peak["parts"]["optimizer"] // 2
    assert peak["parts"]["activations"] == pytest.approx(LAYERS * ROWS * WIDTH * 4, rel=0.07)
    for kind in ("weights", "optimizer", "activations"):
        largest = next(holder for holder in peak["holders"] if holder["kind"] == kind)
        assert (largest["file"], largest["line"]) == (script, marked(script, kind))
    assert max(point["bytes"] for point in report["series"]) == pytest.approx(peak["bytes"], rel=0.01)
    assert [*dict.fromkeys(point["phase"] for point in report["series"])] == ["forward", "backward", "update"]


def test_a_model_from_the_host_that_does_not_fit_is_measured_to_the_end(card, write):
    script = write(f"""
        import resource
        model = {MODEL}
        rows = next(iter(torch.utils.data.DataLoader(torch.ones(8, {WIDTH}), 8, num_workers=1)))
        model = nn.parallel.DistributedDataParallel(model.to(hw.device))  # full
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(rows.to(hw.device)).sum().backward()
            optimizer.step()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < {WEIGHTS // 8 // 1024}
        torch.save(model.module[0].state_dict(), "weights.pt")  # saved
    """)
    result = rehearse(f"16x{card}-40GB", script)
    report = result.to_json()
    assert not result.passed and report["fits"] is False and "It does not fit" in result.text()
    lines = {finding["rule"]: finding["line"] for finding in report["findings"]}
    assert lines == {
        "out-of-memory": marked(script, "full"),
        **dict.fromkeys(("large-file", "value-read"), marked(script, "saved")),
    }
    assert [report["peak"]["parts"][kind] for kind in ("weights", "gradients")] == [WEIGHTS] * 2
    assert report["peak"]["parts"]["communication"] == pytest.approx(WEIGHTS, rel=0.001)
    assert by_kind(report)["all-reduce"]["bytes"] == WEIGHTS


def test_small_values_are_real_and_each_use_of_others_is_named(card, write):
    script = write("""
        ids = torch.arange(8192, device=hw.device)
        count = (ids % 4 == 0).sum()
        dist.all_reduce(count)
        assert count.item() == 8 * 2048
        names = [None] * 8
        dist.all_gather_object(names, "name")
        assert names == ["name"] * 8

        table = nn.Embedding(8192, 1024, device=hw.device)
        optimizer = torch.optim.Adam(table.parameters())
        scaler = torch.amp.GradScaler(hw.device_type)
        hidden = table(ids)
        assert hidden[ids < 10].shape == (10, 1024)
        scaler.scale(hidden.mean()).backward()
        scaler.step(optimizer)
        assert optimizer.state

        print(hidden.mean())  # value-read
        assert not hidden.isnan().any()  # value-decides
        assert len(hidden[hidden[:, 0] > 0]) == 8192  # value-shapes
        experts = hidden[:, :8].topk(2).indices
        assert [(experts == number).sum().item() for number in range(8)] == [2048] * 8  # value-counts
        hidden @ hidden  # error
    """)
    result = rehearse(f"8x{card}", script)
    rules = ("error", "value-read", "value-decides", "value-shapes", "value-counts")
    found = [(finding["rule"], finding["file"], finding["line"]) for finding in result.to_json()["findings"]]
    assert found == [(rule, script, marked(script, rule)) for rule in rules]
    assert result.fits is None and not result.passed


def test_the_peak_is_that_of_the_simulator_that_computes(real, card, write):
    script = write("""
        blocks = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)]
        model = nn.Sequential(nn.Embedding(1024, 256), *blocks, nn.Linear(256, 1024))
        for module in (*blocks, model):
            fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            ids = torch.randint(1024, (8, 128), device=hw.device)
            nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        accel.print_rank_0(hw.max_memory_allocated())
        dist.destroy_process_group()
    """)
    launch = [sys.executable, "-m", "accel", "launch", "--backend", real.name, "--nproc", "2", script]
    computed = subprocess.run(launch, capture_output=True, text=True, check=True).stdout
    peak = rehearse(f"2x{card}", script).to_json()["peak"]["bytes"]
    assert peak == pytest.approx(int(computed.split()[-1]), rel=0.03)


def test_plan_measures_the_activations_of_a_scripts_own_model(card, write, capsys):
    script = write(f"""
        engine = accel.prepare(lambda: {MODEL}, engine="fsdp")
        while True:
            engine.train_step(torch.randn(int(sys.argv[2]), {WIDTH}), lambda model, x: model(x).sum())
    """)
    assert cli.run(["plan", "--json", "--for", f"64x{card}", "--script", script, "--rows", str(ROWS)]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["world_size"] == 64 and plan["choices"]["precision"]["value"] == "bf16" and plan["fits"]
    assert plan["memory"]["measured"] and not any("activations" in note for note in plan["notes"])
    assert plan["memory"]["activations"] == pytest.approx(LAYERS * ROWS * WIDTH * 2, rel=0.07)
    assert plan["memory"]["weights"] == WEIGHTS // 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--script train.py", "Write it like"),
        ("--for 8xH100 --script", "Write it like"),
        ("--for 8xH100 --zero 3 --script train.py", "--zero does not go with --script"),
        ("--for 8xH100 --script absent.py", "no script absent.py"),
        ("--for 8xH1000 --script train.py", "Unknown hardware"),
    ],
)
def test_plan_refuses_before_it_runs_anything(arguments, message, write):
    write("")
    with pytest.raises(SettingsError, match=message):
        cli.run(["plan", *arguments.split()])


def test_ascend_is_refused_where_only_the_stand_in_is_there(needs_sim_npu, write, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE", str(tmp_path / "empty"))
    with pytest.raises(BackendError, match="needs the real torch_npu"):
        rehearse("8xAscend910B", write(""))


def point(phase, **parts):
    return {"phase": phase, "bytes": sum(parts.values()), **dict.fromkeys(KINDS, 0), **parts}


def test_the_picture_stacks_the_kinds_and_keeps_a_brief_peak():
    series = [point("forward", weights=3000)] * 120 + [point("backward", weights=3000, gradients=3000)] * 120
    series[200] = point("backward", weights=3000, gradients=3000, temporaries=6000)
    *rows, _, phases = draw(series)
    columns = ["".join(column).strip() for column in zip(*(row[11:].ljust(72) for row in rows), strict=True)]
    assert columns == ["www"] * 36 + ["gggwww"] * 24 + ["ttttttgggwww"] + ["gggwww"] * 11
    assert rows[0].startswith("  12.0 kB |") and phases[11:] == "forward".ljust(36) + "backward"


def test_a_scripts_text_stays_text():
    name = "a|`b`<i>\x1b[2J.py"
    holder = {"kind": "weights", "bytes": 9, "file": name, "line": 3, "within": None}
    peak = {"bytes": 9, "step": 2, "phase": "update", "parts": {"weights": 9}, "holders": [holder]}
    measured = {
        "peak": peak,
        "series": [point("update", weights=9)],
        "flops": 1,
        "collectives": [],
        "fits": True,
    }
    finding = Finding("sim-cuda", "breaks", name, 4, "<i>[x](y)\n# z")
    report = FullSizeReport(machine_for("H100"), [name], 2, measured, [finding], None, "")
    page = MarkdownIt().enable("table").render(report.markdown())
    assert not any(tag in page for tag in ("<i>", "<a", "<h1", "\x1b")) and "\x1b" not in report.text()
    assert "<td>9 B at <code>a|`b`&lt;i&gt;" in page
