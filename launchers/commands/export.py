"""`accel export`: a Hugging Face folder that Transformers or peft loads."""

import argparse
import json
import shlex
from pathlib import Path

from accel.launchers.sources import open_model
from accel.launchers.terminal import say
from accel.models.exporting import export, export_adapter


def run(args: argparse.Namespace) -> int:
    source = open_model(args.source, args.checkpoint)
    config = source.builder.config
    if config.lora and not args.merge:
        base = export_adapter(source.builder, args.out, source.run)
        base = base or f"what `accel export --from {shlex.quote(config.origins[0])}` writes"
        say(f"Wrote {args.out}: a peft adapter for {base}. --merge writes the whole model.")
    else:
        export(source.builder, args.out, tokenizer=source.run)
        written = json.loads(Path(args.out, "config.json").read_text("utf-8"))
        say(f"Wrote {args.out}: Transformers loads it as {written['architectures'][0]}.")
    return 0
