"""A few of the random scripts that `python -m benchmarks.differential` runs by the thousand."""

import pytest

from accel.testing import run_ranks
from benchmarks.differential import compare, scripts


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(1, range(6)), (2, [*range(6, 18), 151, 188]), (3, [19, 23, 24, 25])]
)
def test_random_scripts_give_their_plain_loops_result(ranks, seeds, tmp_path):
    verdicts = compare.worst(run_ranks(compare.judge, ranks, list(seeds), tuple(scripts.ENGINES), tmp_path))
    assert [reason for verdict, reason in verdicts.values() if verdict == "different"] == []
    assert sum(verdict == "equal" for verdict, _ in verdicts.values()) > len(seeds) / 2


def test_a_wrong_update_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(scripts.nn.utils, "clip_grad_norm_", lambda *_: None)
    seed = next(seed for seed in range(99) if scripts.draw(seed, ["single"]).clip)
    assert compare.verdict_of(scripts.draw(seed, ["single"]), tmp_path / "saved")[0] == "different"
