"""From settings to a model and its data, with no weights made. `accel plan` and `accel train` share it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from accel.errors import AccelError, SettingsError
from accel.launchers.data.dataset import Dataset, load_data
from accel.launchers.data.tokenizer_files import load_chat_template, load_tokenizer
from accel.launchers.sources import open_model
from accel.launchers.terminal import warn
from accel.launchers.training.folder import RunFolder
from accel.models.builder import AnyBuilder, model_builder
from accel.models.families import TRANSFORMERS, family_name
from accel.models.huggingface.files import GENERATION, Files
from accel.models.presets import find_preset
from accel.parallel.state import shape_of
from accel.plan.machine import Machine
from accel.plan.plan import Plan
from accel.plan.planner import make_plan
from accel.plan.resolve import Request
from accel.plan.values import flag

Opened = TypeVar("Opened")


class Recipe:
    def __init__(self, request: Request) -> None:
        self.request = request
        settings = request.settings
        if settings.from_ is None or settings.model != TRANSFORMERS:
            settings = replace(settings, model=family_name(settings.model))
        self.settings = settings
        self._start: AnyBuilder | None = None
        # Where the starting model's tokenizer and generation settings are.
        self._start_folder: Path | str | None = None
        self.family_note: str | None = None
        if settings.from_ is not None:
            source = self._open("from_", partial(open_model, model=settings.model))
            self._start, self._start_folder = source.builder, source.run or self.settings.from_
            config = self._start.config
            if request.asked("model") and settings.model != config.family:
                raise SettingsError(f"{settings.from_} is {config}, not {settings.model}. Drop --model.")
            self.settings = replace(self.settings, model=config.family)
            if source.task is None and config.task == "lm" and config.family != TRANSFORMERS:
                self.family_note = (
                    f"{settings.from_} runs in accel's {config.family} family, which computes the same. "
                    f"--model {TRANSFORMERS} uses Transformers' class instead."
                )
        elif settings.preset and not request.asked("model"):
            self.settings = replace(settings, model=find_preset(settings.preset).family or settings.model)
        if settings.resume and settings.tokenizer not in (None, "bytes", "chars"):
            self._open("tokenizer", load_tokenizer)
        if settings.resume and settings.chat_template:
            self._open("chat_template", load_chat_template)

    def _open(self, name: str, opener: Callable[[str], Opened]) -> Opened:
        """Open the setting called `name`. If that is gone, a resumed run uses the copy in its own folder."""
        settings = self.settings
        source = getattr(settings, name)
        try:
            return opener(source)
        except AccelError:
            if not (settings.resume and settings.out and RunFolder(settings.out).checkpoints()):
                raise
        opened = opener(settings.out)
        warn(f"{flag(name)} {source} cannot be opened, so the run goes on with its own copy.")
        self.settings = replace(settings, **{name: settings.out})  # type: ignore[arg-type]
        return opened

    def outline(self) -> AnyBuilder:
        """The model as far as it is known without reading the data, which can take minutes."""
        settings, name = self.settings, self.settings.tokenizer
        if self._start is not None or (name is None and not settings.data):
            vocab_size = None
        else:
            vocab_size = load_tokenizer(
                "bytes" if not name or name.lower() in ("bytes", "chars") else name
            ).vocab_size
        return model_builder(
            replace(settings, soft_prompt_init=None), vocab_size=vocab_size, start=self._start
        )

    def read_data(self) -> tuple[Dataset, AnyBuilder]:
        """The data, and the model for its vocabulary and labels."""
        data = load_data(self.settings, self.request.asked("split"))
        tokenizer = data.tokenizer
        builder = model_builder(
            self.settings,
            vocab_size=tokenizer.vocab_size,
            labels=data.labels,
            pad_id=tokenizer.pad_id,
            eos_id=tokenizer.eos_id if data.end_of_turn is None else data.end_of_turn,
            encode=tokenizer.encode,
            start=self._start,
        )
        return data, builder

    def plan(self, builder: AnyBuilder, machine: Machine) -> Plan:
        return make_plan(self.request, machine, shape_of(builder.without_weights()))

    def generation_settings(self, data: Dataset) -> dict[str, Any]:
        """The starting model's generation_config.json. For a chat, the end of a turn stops it too."""
        inherited = (
            Files(self._start_folder).read_json(GENERATION)
            if self._start_folder and data.task in ("lm", "chat")
            else None
        )
        settings = inherited or {}
        if data.end_of_turn is not None:
            stops = settings.get("eos_token_id", data.tokenizer.eos_id)
            stops = [data.end_of_turn, *(stops if isinstance(stops, list) else [stops])]
            settings["eos_token_id"] = [token for token in dict.fromkeys(stops) if token is not None]
        return settings
