import json

import pytest

from accel.launchers.cli import main
from accel.launchers.plots import plot_losses


@pytest.fixture
def run(write):
    def run(name, losses, tail="", **settings):
        lines = [json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in enumerate(losses, 1)]
        write(f"{name}/run.json", json.dumps({"settings": {"out": name, **settings}}))
        return write(f"{name}/metrics.jsonl", "".join(lines) + tail).parent

    return run


@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        ([4.0, 3.0, 2.0], "are identical on all 3 steps"),
        (
            [4.0, 3.0001, 2.0, 1.0],
            "agree within 0.0001 (largest gap 3.3e-05) on all 3 steps in common. They have 3 and 4.",
        ),
        ([4.0, 3.001, 9.0], "first differ at step 2: loss 3 against 3.001"),
        ([4.0, 3.0, None], "first differ at step 3: loss 2 against nan"),
    ],
)
def test_the_first_step_at_which_runs_part(run, tmp_path, capsys, losses, verdict):
    runs = run("a", [4.0, 3.0, 2.0], lr=0.1), run("b", losses, tail='{"step": 9, "lo', lr=0.2)
    assert main(["compare", *runs, "--out", tmp_path / "both.png"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert verdict in lines[0]
    assert lines[1:-1] == ["  lr: 0.1 against 0.2"]
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_exit_2(run, tmp_path, capsys):
    good, out = run("good", [1.0]), ["--out", tmp_path / "both.png"]
    for arguments, message in [
        ([good, *out], "two or more"),
        ([good, tmp_path, *out], "Cannot read"),
        ([good, run("new", []), *out], "no steps yet"),
        ([good, run("bad", [1.0], tail='[]\n{"step": 3, "loss": 1}\n'), *out], "line 2"),
        ([good, good, "--tolerance", "nan", *out], "--tolerance"),
        ([good, good, "--out", good / "metrics.jsonl"], "does not name a picture"),
        ([good, good, "--out", tmp_path / "absent" / "both.png"], "Cannot write"),
    ]:
        assert main(["compare", *arguments]) == 2
        assert message in capsys.readouterr().err


def test_names_are_drawn_as_they_are(tmp_path):
    import matplotlib

    metrics = [{"step": step, "loss": 1 / step, "val_loss": None} for step in range(1, 10_000)]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_losses({"$x^{$": metrics, "_hidden 你": metrics[:1], "empty": []}, tmp_path / "loss.svg")
    picture = (tmp_path / "loss.svg").read_text("utf-8")
    assert ">$x^{$<" in picture and ">_hidden 你<" in picture
