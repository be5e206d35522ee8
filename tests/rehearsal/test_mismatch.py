import json

from accel.rehearsal.journal import Journal
from accel.rehearsal.mismatch import CollectiveMatcher


def test_a_mismatch_is_found_however_the_journals_arrive(tmp_path):
    journals, matcher = [Journal(tmp_path / f"{rank}.jsonl") for rank in (0, 1)], CollectiveMatcher()

    def poll(rank, *calls):
        with (tmp_path / f"{rank}.jsonl").open("a") as file:
            print(json.dumps({"type": "start", "backend": "cpu"}), file=file)
            for what in calls:
                call = {"group": "0", "members": [0, 1], "rank": rank, "what": what, "places": [[what, 1]]}
                print(json.dumps({"type": "collective", **call}), file=file)
        journals[rank].read_on()
        return matcher.find_mismatch(journals)

    assert poll(0, "barrier", "all_reduce", "broadcast") is None
    assert poll(1, "barrier") is None
    assert poll(1, "all_reduce") is None
    found = poll(1, "all_gather")
    assert "Rank 0 calls broadcast, while rank 1 calls all_gather" in found.message
    assert matcher.find_mismatch(journals) == found
