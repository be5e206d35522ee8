"""What is declared once stays in step with what reads it."""

from dataclasses import fields
from typing import get_args, get_type_hints

from accel.launchers.flags import given_settings, parse
from accel.plan.keywords import PrepareSettings
from accel.plan.settings import OptimizerSettings, Settings
from accel.plan.values import FIELDS, value_type
from tests.plan.facts import plan


def test_prepares_keywords_are_the_settings_that_it_acts_on():
    keywords = get_type_hints(PrepareSettings)
    acted_on = [
        name for name, field in FIELDS.items() if field.metadata["group"] not in ("model", "data", "run")
    ]
    assert sorted(keywords) == sorted(acted_on)
    for name in keywords.keys() - {"betas"}:
        assert {value_type(name), type(None)} <= set(get_args(keywords[name])), name


def test_grouped_settings_have_flat_names():
    settings = Settings(lr=0.5, pipeline=2)
    assert isinstance(settings, OptimizerSettings) and (settings.lr, settings.pipeline) == (0.5, 2)
    assert {field.metadata["group"] for field in fields(OptimizerSettings)} == {"optimizer"}
    assert (plan(lr=0.5).lr, plan(lr=0.5).settings.lr, plan().keep) == (0.5, 0.5, Settings().keep)


def test_a_switch_that_is_on_in_the_command_can_be_turned_off():
    given = given_settings(parse(["train", "--no-fuse", "--no-kernels", "--shards", "2"]))
    assert given == {"fuse": False, "kernels": False, "shards": 2}
