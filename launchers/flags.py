"""The command line's grammar. The flags of `train` and `plan` are made from the `Settings` class."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn, get_args, get_origin

import accel
from accel.backends.selection import SIMULATORS
from accel.errors import SettingsError, suggest
from accel.plan.values import FIELDS, flag, value_type

# Where the command differs from `accel.prepare`, which leaves the batch, length and layers to a script.
TRAIN_DEFAULTS = {"batch": 16, "steps": 1000, "fuse": True}


class Parser(argparse.ArgumentParser):
    """Reports a mistake as accel does, and takes no abbreviations, which new flags would break."""

    commands: dict[str, "Parser"]

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise SettingsError(
            f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{self.prog} --help`."
        )


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    # Launchers put --local_rank before the command or after it. The environment says the same.
    while argv and argv[0].startswith(("--local_rank", "--local-rank")):
        argv = argv[1 if "=" in argv[0] else 2 :]
    if not argv:
        argv = ["--help"]
    if not argv[0].startswith("-") and argv[0] not in parser.commands:
        parser.error(f"There is no command {argv[0]!r}.{suggest(argv[0], parser.commands)}")
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        command, word = parser.commands[args.command], unknown[0].partition("=")[0]
        if not word.startswith("-"):
            command.error(f"{unknown[0]!r} follows no flag that takes it")
        command.error(f"There is no flag {word}.{suggest(word, command._option_string_actions)}")
    args.argv = list(argv)
    return args


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Only what the user typed, so that files and defaults can fill in the rest."""
    return {name: getattr(args, name) for name in FIELDS if name in args}


def build_parser() -> Parser:
    parser = Parser(
        prog="accel", description="Train one PyTorch codebase on NVIDIA CUDA, Ascend NPU and CPU."
    )
    parser.add_argument("--version", action="version", version=f"accel {accel.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parser.commands = {}
    for name, summary, add_flags in (
        ("doctor", "show the backends found, why the others were not, and a self-test", _doctor),
        ("setup", "fetch and build what a simulator needs, in accel's cache", _setup),
        ("rehearse", "report what a script will do on cards that are not here", _rehearse),
        ("plan", "show the choices, their reasons, and whether the model fits", _plan),
        ("train", "train, evaluate and checkpoint a model", _train),
        ("generate", "sample text from a run or a Hugging Face model", _generate),
        ("launch", "run any script on several processes or machines", _launch),
        ("export", "write a run's model as a Hugging Face folder", _export),
        ("compare", "plot runs together and name the first step at which their losses differ", _compare),
    ):
        usage = "%(prog)s [flags]" if name in ("plan", "train") else None
        command = commands.add_parser(
            name, help=summary, description=summary, usage=usage, prog=f"accel {name}"
        )
        add_flags(command)
        command.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
        parser.commands[name] = command
    return parser


def _doctor(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--check", action="store_true", help="run the conformance suite on the backend")
    parser.add_argument("--out", metavar="FILE", help="also write the report to this file")
    _add_backend(parser)


def _setup(parser: Parser) -> None:
    parser.add_argument("simulator", choices=sorted(SIMULATORS), help="the simulator to set up")


def _plan(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--for", dest="hardware", help="plan for other hardware: 8xV100-32GB, or a profile's JSON file"
    )
    parser.add_argument(
        "--script",
        nargs=argparse.REMAINDER,
        help="a script and its arguments: show the plan that its accel.prepare makes, with measured memory",
    )
    _train(parser)


def _train(parser: Parser) -> None:
    _add_settings(parser)
    _add_machines(parser)


def _generate(parser: Parser) -> None:
    add = parser.add_argument
    _add_source(parser)
    add("--prompt", default="", metavar="TEXT", help="the text to continue")
    add("--max-tokens", type=int, default=200, metavar="N", help="tokens to add (default 200)")
    add("--temperature", type=float, default=0.8, metavar="X", help="0 is greedy (default 0.8)")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, metavar="X", help="sample from the likeliest tokens that hold this share")
    add("--seed", type=int, default=0, metavar="N", help="seed of the sampling (default 0)")
    add("--tokenizer", metavar="NAME", help="for a model that comes without one")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer the prompt through the chat template (default: for a chat model)",
    )
    add("--system", metavar="TEXT", help="the system message of a chat")
    _add_backend(parser)


def _launch(parser: Parser) -> None:
    add = parser.add_argument
    add("--nproc", type=int, metavar="N", help="processes on each machine (default: one per device)")
    add("--max-restarts", type=int, default=0, metavar="N", help="times to start again after a rank dies")
    add("--redirect-cuda", action="store_true", help="send the script's CUDA calls to the active backend")
    _add_backend(parser)
    _add_machines(parser)
    add("--attached", action="store_true", help=argparse.SUPPRESS)
    _add_program(parser)


def _rehearse(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--on",
        metavar="NAMES",
        help="backends, such as sim-cuda,sim-npu (default: each simulator that is set up)",
    )
    add("--nproc", type=int, metavar="N", help="start N ranks, as torchrun would")
    add("--steps", type=int, metavar="N", help="optimizer steps to run (default 5, or 2 with --for)")
    add("--timeout", type=float, metavar="SECONDS", help="limit of each run (default 90, or 600 with --for)")
    add("--json", metavar="FILE", help="also write the report as JSON; with -, print that instead")
    add("--markdown", metavar="FILE", help="the same for Markdown")
    add("--record", metavar="FILE", help="run on this machine's backend, and store summaries of the values")
    add("--against", metavar="FILE", help="compare with such a recording, and not with the CPU")
    add("--for", dest="hardware", help="run one rank of a job on, say, 64xH100, with shapes only")
    _add_program(parser)


def _add_program(parser: Parser) -> None:
    add = parser.add_argument
    add("-m", dest="module", action="store_true", help="the program is a module's name, as in python -m")
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")


def _export(parser: Parser) -> None:
    add = parser.add_argument
    _add_source(parser)
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    add("--merge", action="store_true", help="of a LoRA run, write the whole model and not the adapter")


def _compare(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="two or more run folders")
    add("--out", default="compare.png", metavar="FILE", help="the plot (default compare.png)")
    add("--tolerance", type=float, default=1e-4, metavar="X", help="relative gap that counts (default 1e-4)")


def _add_source(parser: Parser) -> None:
    add = parser.add_argument
    add("--from", dest="source", required=True, help="a run, a checkpoint, or a Hugging Face folder or name")
    add("--checkpoint", metavar="WHICH", help="of a run: newest (the default), best, or a step")


def _add_backend(parser: Parser) -> None:
    parser.add_argument(
        "--backend", metavar="NAME", help="cuda, npu, cpu, sim-cuda, sim-npu or a plug-in's name"
    )


def _add_machines(parser: Parser) -> None:
    add = parser.add_argument_group("machines").add_argument
    add("--nnodes", type=int, metavar="N", help="machines in the job (default 1)")
    add("--node-rank", type=int, metavar="N", help="this machine's number, from 0")
    add("--master-addr", metavar="HOST", help="address of machine 0")
    add("--master-port", type=int, metavar="N", help="port on machine 0 (default 29500)")
    add(
        "--hostfile",
        metavar="FILE",
        help="lines of `name slots=N` or `name:N`; starts every machine over ssh",
    )
    add("--dry-run", action="store_true", help="print what would be started, and start nothing")


def _add_settings(parser: Parser) -> None:
    groups: dict[str, argparse._ArgumentGroup] = {}
    for name, field in FIELDS.items():
        group, help = field.metadata["group"], field.metadata["help"]
        if group not in groups:
            groups[group] = parser.add_argument_group(group)
        default = TRAIN_DEFAULTS.get(name, field.default)
        if default not in (None, ()) and default is not False and "default" not in help:
            values = default if isinstance(default, tuple) else (default,)
            help += (
                f" (default {' '.join(f'{v:g}' if isinstance(v, float) else str(v).lower() for v in values)})"
            )
        groups[group].add_argument(
            flag(name),
            dest=name,
            default=argparse.SUPPRESS,
            help=help.replace("%", "%%"),
            **_how_to_read(name, default),
        )


def _how_to_read(name: str, default: object) -> dict[str, Any]:
    """Types only. Ranges and choices are checked where config files and `accel.prepare` are checked too."""
    limits, kind = FIELDS[name].metadata, value_type(name)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction if default else "store_true"}
    options: dict[str, object] = {}
    if get_origin(kind) is tuple:
        kind, *rest = get_args(kind)
        options = {"nargs": "+", "action": "extend"} if rest == [...] else {"nargs": len(rest) + 1}
    if "bare" in limits:
        options = {"nargs": "?", "const": limits["bare"]}
    choices = limits.get("choices") or limits.get("usual", ())
    metavar = "|".join(map(str, choices)) or {int: "N", float: "X"}.get(kind, "TEXT")
    return {**options, "type": kind, "metavar": limits.get("names", metavar)}
