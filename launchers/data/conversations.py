"""A record in one of the usual layouts of chat data, as a list of messages."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accel.errors import DataError
from accel.launchers.data.formats import plain_name
from accel.launchers.data.tables import cell_text

# The columns that make a conversation, in order of preference.
LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
OPTIONAL = ("system", "system_prompt", "tools", "history", "input", "context")
_LISTED_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]""", re.DOTALL)
# NumPy prints no commas between messages. Strings match too, so that nothing inside one is touched.
_MISSING_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|\}\s+\{""")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    # The indices of the messages to train on.
    trained: list[int]
    tools: list[object] | None


def conversation_of(record: Mapping[str, Any], layouts: tuple[tuple[str, ...], ...]) -> Conversation:
    cells = {plain_name(str(name)): value for name, value in record.items()}
    present = [names for names in layouts if all(plain_name(name) in cells for name in names)]
    if not present:
        raise DataError(
            f"no conversation is among {', '.join(map(repr, list(record)[:12]))}. Give messages, "
            "conversations, prompt and completion, or instruction and output; or name a list of messages "
            "with --text-column."
        )
    # A table of mixed layouts has every column in every row.
    layout = next((names for names in present if cells[plain_name(names[0])]), present[0])
    *prompt, reply = (cells[plain_name(name)] for name in layout)
    if not prompt:
        context, rest = [], _messages(layout[0], reply)
    elif _holds_messages(prompt[0]):
        reply = _list(layout[1], reply) if _holds_messages(reply) else reply
        context, rest = _messages(layout[0], prompt[0]), _reply(layout[1], reply)
    else:
        extras = [name for name in ("input", "context") if name not in layout]
        parts = [cell_text(name, cells.get(name)) for name in (layout[0], *extras)]
        context = [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
        context, rest = _history(cells.get("history")) + context, _reply(layout[1], reply)
    system = cell_text("system", cells.get("system") or cells.get("systemprompt"))
    if system and not any(message["role"] == "system" for message in context + rest):
        context.insert(0, {"role": "system", "content": system})
    messages = context + rest
    trained = [index for index in range(len(context), len(messages)) if _is_trainable_reply(messages, index)]
    return Conversation(messages, trained, _list("tools", cells.get("tools")) or None)


def _is_trainable_reply(messages: list[dict[str, Any]], index: int) -> bool:
    """Whether it is a reply that says something, and whose question is not missing."""
    message, previous = messages[index], messages[max(0, index - 1)]
    if previous["role"] == "user" and not previous["content"].strip():
        return False
    has_content = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and message.get("weight", 1) and has_content)


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_LISTED_MESSAGES.fullmatch(value)))


def _reply(name: str, value: object) -> list[dict[str, Any]]:
    return _messages(name, value if isinstance(value, list) else [{"role": "assistant", "content": value}])


def _history(value: object) -> list[dict[str, Any]]:
    """Alpaca's earlier turns, as pairs of a question and its answer."""
    pairs = _list("history", value)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise DataError("'history' is not a list of [question, answer] pairs. Correct it, or rename it.")
    return [
        {"role": role, "content": cell_text("history", text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _messages(name: str, value: object) -> list[dict[str, Any]]:
    messages = []
    for number, item in enumerate(_list(name, value), 1):
        # Parquet gives every message every key.
        fields = (
            {str(key).lower(): part for key, part in item.items() if part is not None}
            if isinstance(item, dict)
            else {}
        )
        given_role = fields.pop("role", None) or fields.pop("from", None)
        if (role := _ROLES.get(str(given_role).strip().lower())) is None:
            has = f"the role {str(given_role)[:40]!r}" if given_role else "no role"
            raise DataError(
                f"message {number} of {name!r} has {has}. "
                'Write each as {"role": ..., "content": ...}, with the role system, user, assistant or tool.'
            )
        if not {"content", "value", "tool_calls"} & {str(key).lower() for key in item}:
            raise DataError(f'message {number} of {name!r} has no "content". Give its text under that key.')
        content = fields.pop("content", None) if "content" in fields else fields.pop("value", None)
        if isinstance(content, list) and all(
            isinstance(part, dict) and part.get("type") == "text" for part in content
        ):
            content = "".join(cell_text("text", part.get("text")) for part in content)
        messages.append({"role": role, "content": cell_text("content", content), **fields})
    return messages


def _list(name: str, value: object) -> list[Any]:
    """A cell of a CSV file holds a list as JSON, or as pandas prints it."""
    if isinstance(value, str) and (text := value).strip():
        for parse in (json.loads, _printed_value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(text)
                break
    # Hugging Face's datasets stores a `Sequence` of messages as one list for each key.
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        with suppress(ValueError):
            value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    if isinstance(value, list):
        return value
    if isinstance(value, dict) or cell_text(name, value).strip():
        raise DataError(f"{name!r} is not a list. Write it as a JSON array.")
    return []


def _printed_value(text: str) -> object:
    return ast.literal_eval(_MISSING_COMMA.sub(lambda match: match[1] or "}, {", text))
