"""The examples of a loop before and after its move to accel."""

import runpy
import sys
from difflib import SequenceMatcher
from pathlib import Path

import pytest
import torch

from accel.testing import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples" / "porting_a_loop"


def weights_from(name, folder):
    """It runs in a rank's process, because Accelerate keeps state for good."""
    sys.argv = [name, str(folder / f"{name}-{torch.distributed.get_rank()}.pt")]
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    return torch.load(sys.argv[1], map_location="cpu")


def run_each(names, folder):
    return [weights_from(name, folder) for name in names]


@pytest.mark.parametrize("name", ["plain", "with_accelerate"])
def test_the_move_changes_at_most_five_lines(name):
    before, after = (
        list(filter(None, (EXAMPLES / f"{one}.py").read_text().splitlines())) for one in (name, "with_accel")
    )
    edits = [edit for edit in SequenceMatcher(None, before, after).get_opcodes() if edit[0] != "equal"]
    added, removed = (sum(edit[at + 1] - edit[at] for edit in edits) for at in (3, 1))
    assert 0 < max(added, removed) <= 5


def test_all_three_end_with_the_same_weights_on_one_rank_or_three(tmp_path):
    ((plain, *others),) = run_ranks(run_each, 1, ["plain", "with_accelerate", "with_accel"], tmp_path)
    others += run_ranks(weights_from, 3, "with_accel", tmp_path)
    torch.testing.assert_close(others, [plain] * 5, atol=1e-5, rtol=0)
