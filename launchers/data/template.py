"""A tokenizer's chat template: a stranger's Jinja program, run in a sandbox as Transformers runs it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from accel.errors import DataError
from accel.launchers.data.tokenizer import Tokenizer
from accel.textfiles import MAX_LINE

Message = Mapping[str, Any]
Span = tuple[int, int]  # of characters

# Unicode's noncharacters, which no text should hold.
_OPEN, _CLOSE, _STAND_IN = "\ufdd0\ufdef", "\ufdd1\ufdef", "\ufdd2\ufdef"


class _Generation(Extension):
    """`{% generation %}`, with which a template marks what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return f"{_OPEN}{caller()}{_CLOSE}"


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise DataError(
                f"The tokenizer {tokenizer.name} has no chat template. Start --from a chat model, or train "
                "with --chat-template and a Jinja file or a model that has one."
            )
        self._name, self.inner = tokenizer.name, tokenizer.portable()
        self._tokens = {f"{role}_token": self.inner.id_to_token(at) for role, at in tokenizer.special.items()}
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": datetime.now().strftime}
        try:
            self._template = sandbox.from_string(tokenizer.chat_template)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise DataError(
                f"The chat template of {self._name} is not valid Jinja ({error}). Mend it."
            ) from None

        # What follows a reply, up to its first special token, is how a turn ends.
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _STAND_IN}]
        text = self.render(probe)
        self._refuse_split_tokens(text)
        tail = text.partition(_STAND_IN)[2]
        added = self.inner.get_added_tokens_decoder()
        special = {at: token.content for at, token in added.items() if token.special}
        self._special = list(special.values())
        ends = self.inner.encode(tail, add_special_tokens=False).ids
        self.end_of_turn = next((at for at in ends if at in special or at == tokenizer.eos_id), None)
        self._end = "" if self.end_of_turn is None else self.inner.id_to_token(self.end_of_turn) or ""
        self._closing = "".join(tail.partition(self._end)[:2]) if self._end else tail

    def render(self, messages: Sequence[Message], tools: object = None, reply: bool = False) -> str:
        """With `reply`, the text ends where the assistant's next turn begins."""
        return _unmarked(self._run(messages, tools, reply))

    def with_turns(
        self, messages: Sequence[Message], tools: object, trained: list[int]
    ) -> tuple[str, list[Span]]:
        """The text, and where in it the `trained` messages lie, each up to its end-of-turn token."""
        marked = self._run(messages, tools, False)
        text, spans = _unmarked(marked), _marked_spans(marked)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if spans and trained == replies:
            spans = [(start, self._closed(text, start, end)) for start, end in spans]
        elif len(spans) == len(replies):
            chosen = (spans[replies.index(index)] for index in trained)
            spans = [(start, self._closed(text, start, end)) for start, end in chosen]
        else:
            spans = [
                self._turn_by_prefix(text, messages, tools, index)
                or self._turn_by_placeholder(text, messages, tools, index)
                for index in trained
            ]
        # A template that knows no tools renders a call as an empty turn, which must not be trained on.
        return text, [span for span in spans if text[slice(*span)].strip() not in ("", self._closing.strip())]

    def _refuse_split_tokens(self, text: str) -> None:
        """A folder without tokenizer.json may name special tokens that only Transformers keeps whole."""
        ids = self.inner.encode(text, add_special_tokens=False).ids
        for token in self._tokens.values():
            if token and token in text and self.inner.token_to_id(token) not in ids:
                raise DataError(
                    f"The tokenizer {self._name} would cut its chat template's {token} into pieces. Save it "
                    "again with Transformers (AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)) "
                    "and give --tokenizer FOLDER."
                )

    def _turn_by_prefix(
        self, text: str, messages: Sequence[Message], tools: object, index: int
    ) -> Span | None:
        """What the turn adds to the conversation before it. None where later turns change how it reads."""
        if not index:
            return None
        before, through = (
            self.render(messages[:index], tools, True),
            self.render(messages[: index + 1], tools),
        )
        if not (text.startswith(through) and through.startswith(before)):
            return None
        end = through.rfind(self._end, len(before)) if self._end else -1
        return len(before), len(through) if end < 0 else end + len(self._end)

    def _turn_by_placeholder(self, text: str, messages: Sequence[Message], tools: object, index: int) -> Span:
        """The span that changes when a placeholder reply replaces the turn."""
        changed = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        with suppress(DataError):
            before, found, after = self.render(changed, tools).partition(_STAND_IN)
            # Some templates end the last turn with another token than the others.
            closings = [self._closing, *self._special] if self._end else [self._closing]
            rest = after.removeprefix(next(filter(after.startswith, closings), ""))
            start, end = sum(takewhile(bool, map(eq, text, before))), len(text) - len(rest)
            is_own_turn = start == len(before) or (self._end and self._end not in before[start:])
            if found and is_own_turn and text.endswith(rest) and start <= end:
                return start, end
        raise DataError(
            f"the chat template of {self._name} does not show where message {index + 1} lies. "
            "Mark the assistant's part with {% generation %} in a --chat-template."
        )

    def _closed(self, text: str, start: int, end: int) -> int:
        """Extend the span over the end-of-turn token, or the model would never learn to stop."""
        if text[start:end].rstrip().endswith(self._closing.strip()) and self._end:
            return end
        return end + len(self._closing) * text.startswith(self._closing, end)

    def _run(self, messages: Sequence[Message], tools: object, reply: bool) -> str:
        values = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": reply}
        pieces, size = [], 0
        try:
            for piece in self._template.generate(**values, **self._tokens):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_LINE:
                    raise TemplateError(f"it writes more than {MAX_LINE:,} characters")
        except Exception as error:  # The template may do anything.
            cause = str(error)[:300].rstrip(".") or type(error).__name__
            raise DataError(
                f"The chat template of {self._name} failed: {cause}. "
                "Correct the conversation, or use another --chat-template."
            ) from None
        return "".join(pieces)


def _unmarked(text: str) -> str:
    return text.replace(_OPEN, "").replace(_CLOSE, "")


def _marked_spans(marked: str) -> list[Span]:
    pieces = re.split(f"{_OPEN}|{_CLOSE}", marked)
    ends = list(accumulate(map(len, pieces)))
    return list(zip(ends[::2], ends[1::2], strict=False))
