import json
import re

import pandas
import pytest

from accel.errors import DataError
from accel.launchers.tasks import build_task
from accel.launchers.tasks.base import IGNORE
from tests.data.chat import TEMPLATES, marked, save_tokenizer, unmarked
from tests.data.helpers import load

transformers = pytest.importorskip("transformers")
CHATML = unmarked(TEMPLATES["headers and a default system message"])


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


CHATS = [
    turns("Hi", "Hello"),
    turns("yes", "yes", "assistant", " a café ☕\n\nyes ", "{{ 1 + 1 }} <b>", "the type", system="Say yes"),
    turns("One", "two", "and then?"),
]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def task_of(path, tokenizer, seq_len=256, **settings):
    data = load(path, task="chat", tokenizer=str(tokenizer), **settings)
    data.chats["valid"] = data.chats["train"]  # Held-out rows keep their order.
    return build_task(data, seq_len, 0)


def ids_and_labels(task):
    (batch,) = task.eval_batches("valid", 100)
    return [
        (ids[real].tolist(), labels[real].tolist(), set(labels[~real].tolist()) - {IGNORE})
        for ids, labels, real in zip(
            batch["input_ids"], batch["labels"], batch["attention_mask"] == 1, strict=True
        )
    ]


def by_transformers(tokenizer, messages, template):
    theirs = tokenizer.apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, mask = theirs["input_ids"], theirs["assistant_masks"]
    return ids[:-1], [token if own else IGNORE for token, own in zip(ids[1:], mask[1:], strict=True)], set()


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), CHATML)
    return folder


@pytest.mark.parametrize("form", [unmarked, marked])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_labels_are_those_of_transformers(write, tmp_path, name, form):
    theirs = save_tokenizer(tmp_path, form(TEMPLATES[name]))
    ours = ids_and_labels(
        task_of(write("a.jsonl", json_lines({"messages": chat} for chat in CHATS)), tmp_path)
    )
    assert ours == [by_transformers(theirs, chat, marked(TEMPLATES[name])) for chat in CHATS]
    for (ids, labels, _), replies in zip(ours, (1, 3, 1), strict=True):
        assert ids.count(theirs.bos_token_id) <= 1
        assert sum(label in (theirs.pad_token_id, theirs.eos_token_id) for label in labels) == replies


def test_smollm2s_own_template(write, hub_model):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = ids_and_labels(task_of(write("a.jsonl", json_lines({"messages": chat} for chat in CHATS)), folder))
    for (ids, labels, _), chat in zip(ours, CHATS, strict=True):
        assert ids == theirs.apply_chat_template(chat, return_dict=True)["input_ids"][:-1]
        replies = "".join(turn["content"] + "<|im_end|>" for turn in chat if turn["role"] == "assistant")
        assert theirs.decode([label for label in labels if label != IGNORE]) == replies


def test_a_tokenizer_that_would_split_the_templates_tokens_is_refused(write, tmp_path):
    save_tokenizer(tmp_path, CHATML).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(DataError, match=r"<\|end\|> into pieces"):
        task_of(write("a.jsonl", json_lines([{"messages": CHATS[0]}])), tmp_path)


def test_the_end_of_a_turn_is_trained_where_a_template_leaves_it_unmarked(write, tmp_path, chatml):
    path = write("a.jsonl", json_lines({"messages": chat} for chat in CHATS))
    template = write(
        "t.jinja", marked(TEMPLATES["headers and a default system message"].replace("<|end|>]]", "]]<|end|>"))
    )
    assert ids_and_labels(task_of(path, chatml, chat_template=str(template))) == ids_and_labels(
        task_of(path, chatml)
    )


CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add", "arguments": {"a": "é"}}]}
WITH_A_TOOL = [*turns("Add"), CALL, {"role": "tool", "content": "3"}, *turns("", "Three", "Sure?", "Yes")[1:]]
THINKING = (
    "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "[[{{ '<think></think>' if loop.last }}{{ m.content + '\n' if m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|end|>]]{% else %}{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}{% endif %}"
)


def test_a_call_is_trained_where_the_template_rewrites_earlier_turns(write, tmp_path):
    theirs = save_tokenizer(tmp_path, unmarked(THINKING))
    task = task_of(write("a.jsonl", json_lines([{"messages": WITH_A_TOOL}])), tmp_path)
    assert ids_and_labels(task) == [by_transformers(theirs, WITH_A_TOOL, marked(THINKING))]


def test_a_call_that_the_template_drops_does_not_teach_an_empty_reply(write, chatml):
    sample = task_of(write("a.jsonl", json_lines([{"messages": WITH_A_TOOL}])), chatml).notes[0]
    assert re.findall("«(.+?)»", sample) == ["Three<|end|>", "Yes<|end|>"]


ASKED = turns("Translate\n\ncafé", "coffee", system="Be brief")
SHAREGPT = [{"from": "human", "value": "Translate\n\ncafé"}, {"from": "gpt", "value": "coffee"}]
LAYOUTS = {
    "messages": {"id": 1, "prompt": "unused", "Messages": ASKED},
    "parts": {
        "messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in ASKED]
    },
    "sharegpt": {"system": "Be brief", "conversations": SHAREGPT},
    "completion": {"system": "Be brief", "prompt": "Translate\n\ncafé", "completion": "coffee"},
    "orca": {"system_prompt": "Be brief", "question": "Translate\n\ncafé", "response": "coffee"},
    "a list for each key": {"messages": {key: [turn[key] for turn in ASKED] for key in ("role", "content")}},
    "blank input": {
        "system": "Be brief",
        "instruction": "Translate\n\ncafé",
        "input": " ",
        "output": "coffee",
    },
    "lists": {"prompt": ASKED[:2], "completion": ASKED[2:]},
    "alpaca": {"system": "Be brief", "instruction": "Translate", "input": "café", "output": "coffee"},
    "no input": {"system": "Be brief", "instruction": "Translate\n\ncafé", "input": None, "output": "coffee"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format_is_the_same_conversation(write, tmp_path, chatml, layout):
    clean = task_of(write("clean.jsonl", json_lines([{"messages": ASKED}])), chatml)
    frame = pandas.DataFrame([LAYOUTS[layout]])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json", orient="records", indent=1)
    frame.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    for name in ("a.parquet", "a.json", "a.csv"):
        task = task_of(tmp_path / name, chatml)
        assert ids_and_labels(task) == ids_and_labels(clean)
        assert task.data.identity["data"]["sha256"] == clean.data.identity["data"]["sha256"]


def test_parquet_that_pandas_has_written_as_csv(tmp_path, chatml):
    chats = [*CHATS, turns("} {", "it's '} {' or \"}\n {\"")]
    pandas.DataFrame({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    pandas.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    ours, clean = (ids_and_labels(task_of(tmp_path / name, chatml)) for name in ("a.csv", "a.parquet"))
    assert ours == clean


def test_a_cell_that_reads_like_a_column_is_no_header(write, chatml):
    task = task_of(write("a.csv", "prompt,completion\nA talk?,Conversation\nMail?,Messages\n"), chatml)
    assert task.size("train") == 2 and "«Conversation<|end|>»" in task.notes[0]


@pytest.mark.parametrize(
    "record",
    [
        {"history": [["a", "b"]], "instruction": "c", "output": "d"},
        {"prompt": turns("a", "b", "c"), "completion": "d"},
        {"messages": [{**turn, "weight": int(turn["content"] == "d")} for turn in turns(*"abcd")]},
    ],
)
def test_turns_given_as_context_are_not_trained(write, chatml, record):
    sample = task_of(write("a.jsonl", json_lines([record])), chatml).notes[0]
    assert "\nb<|end|>" in sample and sample.count("«") == 2 and sample.endswith("assistant\n«d<|end|>»")


def test_rows_that_are_cut_or_teach_nothing_are_counted(write, chatml):
    chats = [
        turns("a", "b"),
        turns("a", "b " * 99),
        turns("a " * 99, "b"),
        turns("a"),
        turns("a", " "),
        turns("", "b"),
        [],
    ]
    path = write("a.jsonl", json_lines({"messages": chat} for chat in chats))
    data = load(path, task="chat", tokenizer=str(chatml))
    task = build_task(data, 48, 0)
    assert (
        "Of 7 conversations, 1 are cut" in task.notes[1]
        and "4 with no question or no reply, and 1 whose" in task.notes[1]
    )
    assert task.size("train") == 2 and task.train_batch(0, 2)["labels"].shape == (2, 48)
    with pytest.raises(DataError, match="raise --seq-len"):
        build_task(data, 4, 0)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "no conversation is among 'text'"),
        ({"messages": "hello"}, "'messages' is not a list"),
        ({"messages": ["hello"]}, "message 1 of 'messages' has no role"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "has the role 'asistant'"),
        ({"messages": [{"role": "user", "text": "a"}]}, 'has no "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "holds a list or an object"),
        ({"prompt": "a", "completion": "\ud83d"}, "half of a character"),
    ],
)
def test_a_bad_record_is_named_by_its_line(write, chatml, record, message):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 2: .*{message}"):
        task_of(write("a.jsonl", json_lines([{"messages": CHATS[0]}, record])), chatml)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ ('{0.__globals__.json}' | attr('format'))(raise_exception) }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("{% for n in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "writes more than"),
        ("{% if %}", "not valid Jinja"),
        (
            "{{ raise_exception('Roles must alternate') if messages[0].role == 'system' }}",
            "line 1: .*alternate",
        ),
    ],
)
def test_a_template_stays_in_its_sandbox(write, template, message):
    path = write("a.jsonl", json_lines([{"messages": ASKED}]))
    with pytest.raises(DataError, match=message):
        task_of(path, "bytes", chat_template=str(write("t.jinja", template)))
    with pytest.raises(DataError, match=r"no chat template.*--chat-template"):
        task_of(path, "bytes")
