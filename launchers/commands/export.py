"""`accel export`: a Hugging Face folder that Transformers loads."""

import argparse

from accel.launchers.sources import open_source
from accel.launchers.terminal import say
from accel.models import export


def run(args: argparse.Namespace) -> int:
    source = open_source(args.source, args.checkpoint)
    export(source.builder, args.out, tokenizer=source.run)
    say(f"Wrote {args.out}: {source.builder.config}")
    return 0
