"""`accel generate`: continue a prompt, or answer it, one token at a time."""

import argparse
import sys
from itertools import takewhile

from accel.backends import get_accelerator
from accel.errors import ModelError, SettingsError
from accel.launchers.data.template import ChatTemplate
from accel.launchers.data.tokenizer import Tokenizer
from accel.launchers.data.tokenizer_files import load_tokenizer
from accel.launchers.sources import open_model
from accel.launchers.terminal import printable
from accel.models import stream
from accel.models.generation import Sampling


def run(args: argparse.Namespace) -> int:
    sampling = {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")}
    Sampling(**sampling)  # Refuses bad values before any weight is read.
    hw = get_accelerator(args.backend)
    source = open_model(args.source, args.checkpoint)
    config = source.builder.config
    if config.task != "lm":
        raise ModelError(f"{args.source} is {config}. Only a model trained with --task lm writes text.")
    # Only the run knows the alphabet of its `chars`.
    tokenizer = load_tokenizer(
        (source.run or args.source) if args.tokenizer in (None, "chars") else args.tokenizer
    )
    if tokenizer.vocab_size > config.vocab_size:
        raise SettingsError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, and the model knows {config.vocab_size}. "
            "Use the tokenizer it was trained with."
        )
    is_chat_model = source.task == "chat" if source.task else tokenizer.chat_template is not None
    chat = bool(args.system or (is_chat_model and args.prompt)) if args.chat is None else args.chat
    if args.system and not chat:
        raise SettingsError("--system is a message of a chat. Drop it, or --no-chat.")
    prompt, stops = _as_chat(tokenizer, args) if chat else (tokenizer.prompt(args.prompt), set())
    if not prompt:
        if tokenizer.eos_id is None:
            raise SettingsError("This tokenizer has no token that starts a text. Give --prompt TEXT.")
        prompt = [tokenizer.eos_id]

    tokens = stream(
        source.builder().to(hw.device).eval(), prompt, vocab_size=tokenizer.vocab_size, **sampling
    )
    # A model can write anything, escape sequences included. A file or a pipe gets the text as it is.
    shown = printable if sys.stdout.isatty() else str
    print("" if chat else shown(args.prompt), end="", flush=True)
    for piece in tokenizer.stream(takewhile(lambda token: token not in stops, tokens), prompt=prompt):
        print(shown(piece), end="", flush=True)
    print()
    return 0


def _as_chat(tokenizer: Tokenizer, args: argparse.Namespace) -> tuple[list[int], set[int | None]]:
    """The ids that ask for a reply to the prompt, and those that end one."""
    template = ChatTemplate(tokenizer)
    messages = [{"role": "system", "content": args.system}] if args.system else []
    text = template.render([*messages, {"role": "user", "content": args.prompt}], reply=True)
    return tokenizer.encode(text), {template.end_of_turn, tokenizer.eos_id}
