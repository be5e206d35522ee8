import pytest

from accel.errors import DataError
from accel.launchers.data.dataset import PARTS, differences
from tests.data.helpers import load, rows_of, text_of


def parts_of(data):
    return [text_of(data, part).split() for part in PARTS]


@pytest.mark.parametrize(
    ("train", "valid", "test", "unused"),
    [
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens", "README.md"),
        ("Train.txt", "Validation.txt", "TEST.txt", "all.txt train.py"),
        (
            "d/train-00000-of-00002-9f.txt d/train-00001-of-00002-c0.txt",
            "",
            "d/test-00000-of-00001-ab.txt",
            "",
        ),
        ("train/a.txt train/test_pilot.txt", "dev/a.txt", "test/train_robbery.txt", "LICENSE"),
        ("train/00.txt.gz", "val.txt.gz", "test.txt.gz", ""),
        ("web_train_001.txt web_train_002.txt", "web_val_000.txt", "", ""),
        ("train.txt", "dev_matched.txt dev_mismatched.txt", "", ""),
        ("TinyStoriesV2-GPT4-train.txt", "TinyStoriesV2-GPT4-valid.txt", "", ""),
        ("mnli_train.txt", "mnli_dev_matched.txt mnli_dev_mismatched.txt", "", ""),
        ("newsTrain.txt", "", "newsTest.txt", ""),
        ("part1.txt part2.txt", "valid.txt", "", ""),
        ("contest.txt test_pilot.txt train_robbery.txt", "", "", ""),
        ("model.py test/notes.txt test.py train.py", "", "", ""),
        ("test.txt", "", "", ""),
    ],
)
def test_files_named_for_a_part_are_that_part(write, tmp_path, train, valid, test, unused):
    for name in f"{train} {valid} {test} {unused}".split():
        write(f"test/{name}", name + " ")
    for given in ("test", "test/**"):
        data = load(tmp_path / given)
        assert [sorted(part) for part in parts_of(data)] == [sorted(p.split()) for p in (train, valid, test)]
        assert any("Left out" in note for note in data.notes) == bool(unused)


def test_a_name_that_may_mean_a_held_out_part_is_pointed_out(write, tmp_path):
    write("train_data.txt", "a ")
    held_out = write("test_set.txt", "b ")
    assert "test_set.txt is trained on. If it is meant to be held out" in load(tmp_path).notes[0]
    assert load(tmp_path, test_data=(str(held_out),), split=(9, 0, 1)).notes[0].startswith("--split cuts")


def test_the_readme_of_a_downloaded_data_set_is_not_data(write, tmp_path):
    readme = write("README.md", "about ")
    write("data/train-00000-of-00001.jsonl", '{"text": "row"}')
    assert text_of(data := load(tmp_path)) == "row" and "README.md" in data.notes[0]
    assert "about" in text_of(load(tmp_path, file_splits=False))
    assert "about" in text_of(load(readme, tmp_path / "data"))
    assert "about" in text_of(load(write("book.txt", "prose").parent))


def test_flags_win_over_names_and_their_files_are_never_trained_on(write, tmp_path):
    for name in ("train1", "train2", "valid", "test"):
        write(f"{name}.txt", name + " ")
    data = load(tmp_path, valid_data=(str(tmp_path / "train2.txt"),))
    assert parts_of(data) == [["train1"], ["train2"], ["test"]]
    assert differences(load(tmp_path).identity, data.identity)
    assert parts_of(load(tmp_path, file_splits=False))[0] == ["test", "train1", "train2", "valid"]
    with pytest.raises(DataError, match="also held out"):
        load(tmp_path / "test.txt", test_data=(str(tmp_path / "test.txt"),))
    with pytest.raises(DataError, match=r"--valid-data .* matches no file"):
        load(tmp_path, valid_data=("absent",))
    with pytest.raises(DataError, match=r"valid\.txt is empty"):
        load(write("valid.txt", "").parent)


def test_split_cuts_only_the_parts_that_have_no_files(write, tmp_path):
    write("train.txt", "a" * 90 + "b" * 10)
    write("test.txt", "zz")
    assert parts_of(load(tmp_path, split=(81, 9, 10))) == [["a" * 90], ["b" * 10], ["zz"]]
    assert "No file holds a validation part" in load(tmp_path).notes[-1]


def test_labelled_files_share_their_classes(write, tmp_path):
    write("train.csv", "text,label\na,yes\nb,no\n")
    write("validation.jsonl", '{"text": "c", "label": "Yes"}')
    write("test.csv", "label;text\nno;d\n")
    data = load(tmp_path, task="classify")
    assert [rows_of(data, part) for part in PARTS] == [
        [("a", "yes"), ("b", "no")],
        [("c", "yes")],
        [("d", "no")],
    ]
    for unlabelled in ("id,text\n1,d\n", "text,label\nd,\n", "text,label\nd,-1\n"):
        write("test.csv", unlabelled)
        data = load(tmp_path, task="classify")
        assert rows_of(data, "test") == [] and "has no labels" in data.notes[1]
