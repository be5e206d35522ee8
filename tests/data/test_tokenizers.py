import random
from pydoc_data.topics import topics

import numpy as np
import pytest
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Library

from accel.errors import DataError
from accel.launchers.data import subwords
from accel.launchers.data.tokenizer import Bytes, Chars, Ids
from accel.launchers.data.tokenizer_files import load_tokenizer, save_tokenizer
from tests.data.helpers import ids_of, load

PROSE = "".join(topics.values())[:30_000]
SAMPLE = "The naïve café said 你好 😀 twice"


def awkward_text():
    words = [*PROSE.split()[:300], "  ", "\n\n\n", " \n ", "\t", "it's", "<|endoftext|>", "你好，世界。" * 30]
    words += ["1234567890" * 30, "=" * 300, "e\u0301", "😀", " " * 200]
    choose = random.Random(0).choice
    return "".join(choose(words) + choose(["", " ", " ", "\n"]) for _ in range(6000))


def train(style):
    """Small tokenizers built the way GPT-2's, Llama 2's, Llama 3's and BERT's are."""
    if style == "bert":
        library = Library(models.WordPiece(unk_token="[UNK]"))
        library.normalizer, library.pre_tokenizer = (
            normalizers.BertNormalizer(),
            pre_tokenizers.BertPreTokenizer(),
        )
        library.decoder = decoders.WordPiece()
        marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        library.train_from_iterator([PROSE], trainers.WordPieceTrainer(vocab_size=500, special_tokens=marks))
        library.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    elif style == "llama2":
        library = Library(models.BPE(unk_token="<unk>"))
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        library.decoder = decoders.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>", "</s>"])
        library.train_from_iterator(PROSE.splitlines(), trainer)
        library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        library = Library(models.BPE())
        digits = [pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")] * (style == "llama3")
        library.pre_tokenizer = pre_tokenizers.Sequence(
            [*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
        library.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=600,
            special_tokens=["<|endoftext|>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        )
        library.train_from_iterator([PROSE, "1234567890" * 100], trainer)
    return library


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {style: tmp_path_factory.mktemp(style) for style in ("gpt2", "llama2", "llama3", "bert")}
    for style, folder in folders.items():
        train(style).save(str(folder / "tokenizer.json"))
    return folders


def whole(folder, text):
    return Library.from_file(str(folder / "tokenizer.json")).encode(text, add_special_tokens=False).ids


def assert_pieces_equal_whole(folder, monkeypatch):
    monkeypatch.setattr(subwords, "PIECE", 300)
    text = awkward_text()
    pieces = list(load_tokenizer(folder).encode_chunks(text[i : i + 777] for i in range(0, len(text), 777)))
    assert len(pieces) > 100
    assert np.concatenate(pieces).tolist() == whole(folder, text)


@pytest.mark.parametrize("style", ["gpt2", "llama2", "llama3", "bert"])
def test_tokenising_in_pieces_equals_the_whole_text(folders, style, monkeypatch):
    assert_pieces_equal_whole(folders[style], monkeypatch)


@pytest.mark.parametrize(
    ("name", "special", "template"),
    [
        ("distilbert/distilgpt2", {"eos": 50256}, ([], [])),
        ("google-bert/bert-base-uncased", {"pad": 0, "cls": 101, "sep": 102, "mask": 103}, ([101], [102])),
    ],
)
def test_published_tokenizers(hub_model, tmp_path, monkeypatch, name, special, template):
    folder = hub_model(name)
    assert_pieces_equal_whole(folder, monkeypatch)
    for file in ("vocab.txt", "vocab.json", "merges.txt"):
        if (folder / file).exists():
            (tmp_path / file).write_bytes((folder / file).read_bytes())
    for tokenizer in map(load_tokenizer, (folder, tmp_path)):
        assert special.items() <= tokenizer.special.items()
        assert (list(tokenizer.opening), list(tokenizer.closing)) == template
        assert tokenizer.encode(SAMPLE) == whole(folder, SAMPLE)


def test_text_without_a_break_is_refused_at_the_limit(folders, monkeypatch):
    monkeypatch.setattr(subwords, "MAX_LINE", 50_000)
    with pytest.raises(DataError, match="without a break"):
        list(load_tokenizer(folders["gpt2"]).encode_chunks(iter(lambda: "a" * 10_000, None)))


def test_documents_are_separated_by_the_end_of_text_token(folders, write):
    paths = write("a.txt", "one"), write("b.jsonl", '{"text": "two"}\n{"text": "three"}\n')
    data = load(*paths, tokenizer=str(folders["gpt2"]))
    assert ids_of(data.text["train"]) == whole(folders["gpt2"], "one<|endoftext|>two<|endoftext|>three")
    assert data.tokenizer.pad_id == data.tokenizer.eos_id == 0


@pytest.fixture(params=["bytes", "marked bytes", "chars", "marked chars", "gpt2", "llama2", "bert"])
def tokenizer(request, folders):
    if request.param in folders:
        return load_tokenizer(folders[request.param])
    marked = "marked" in request.param
    return Bytes(marked) if "bytes" in request.param else Chars("".join(sorted(set(SAMPLE + "\n"))), marked)


def test_saved_tokenizers_load_here_and_in_transformers(tokenizer, tmp_path):
    from transformers import AutoTokenizer

    save_tokenizer(tokenizer, tmp_path)
    assert load_tokenizer(tmp_path).fingerprint() == tokenizer.fingerprint()
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(SAMPLE).input_ids == [*tokenizer.prompt(SAMPLE), *tokenizer.closing]
    assert len(theirs) == tokenizer.vocab_size
    ids = tokenizer.encode(SAMPLE)
    assert theirs.decode(ids, skip_special_tokens=True) == tokenizer.decode(ids)


def test_streamed_text_equals_decoded_text(tokenizer):
    ids = tokenizer.prompt(SAMPLE)
    prompt = ids[:3]
    pieces = list(tokenizer.stream(ids[len(prompt) :], prompt))
    assert len(pieces) > 3
    assert tokenizer.decode(prompt) + "".join(pieces) == tokenizer.decode(ids)


def test_a_cut_character_is_flushed_at_the_end():
    assert list(Bytes().stream("a€".encode()[:-1])) == ["a", "\ufffd"]


def test_unknown_text_is_named():
    with pytest.raises(DataError, match="'z' was not in the text"):
        Chars("ab").encode("abz")
    with pytest.raises(DataError, match="not valid Unicode"):
        Bytes().encode("\udce9")
    with pytest.raises(DataError, match="'300' is not a token id below 300"):
        Ids(300, marked=False).encode("1 300")


def test_the_default_is_the_starting_models_tokenizer(folders, write, tmp_path):
    text = write("a.txt", SAMPLE)
    assert load(text).tokenizer.vocab_size == 256
    assert load(text, from_=str(folders["gpt2"])).tokenizer.vocab_size == 600
    assert "holds no tokenizer" in load(text, from_=str(tmp_path)).notes[0]
    with pytest.raises(DataError, match="needs a mask token"):
        load(text, task="mlm", tokenizer=str(folders["llama2"]))


@pytest.mark.parametrize(
    ("file", "message"),
    [("tokenizer.json", "damaged"), ("tokenizer.model", "SentencePiece"), ("other", "no tokenizer.json")],
)
def test_unusable_tokenizer_folders(write, file, message):
    with pytest.raises(DataError, match=message):
        load_tokenizer(write(file, '{"cut": ').parent)


def test_a_runs_alphabet_is_kept_for_new_text(write, tmp_path):
    save_tokenizer(Chars("abc"), tmp_path)
    text = write("a.txt", "cb")
    data = load(text, from_=str(tmp_path), tokenizer="chars")
    assert (ids_of(data.text["train"]), data.notes) == ([2, 1], [])
    assert "numbers tokens differently" in load(text, from_=str(tmp_path), tokenizer="bytes").notes[0]
    with pytest.raises(DataError, match=r"b.txt: The character 'd'"):
        load(write("b.txt", "cd"), from_=str(tmp_path))
