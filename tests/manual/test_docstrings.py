"""Everything that is exported is described well enough for an editor and for the generated reference."""

import ast
import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("accel", "accel.models", "accel.ops", "accel.optim", "accel.testing")
EXPORTED = {
    f"{package}.{name}": value
    for package in PACKAGES
    for name in import_module(package).__all__
    if callable(value := getattr(import_module(package), name))
}


def faults_of_arguments(function, docstring):
    for argument in inspect.signature(function).parameters.values():
        if argument.name in ("self", "cls"):
            continue
        if argument.annotation is argument.empty:
            yield f"{argument.name} has no type"
        elif argument.kind is argument.VAR_KEYWORD and "Unpack" not in str(argument.annotation):
            yield f"**{argument.name} hides its keywords from an editor"
        # One entry may describe several, as in "q, k, v: ...".
        if not re.search(rf"(?m)^ +(\w+, )*\**{argument.name}(, \w+)*( \(.*\))?:", docstring):
            yield f"{argument.name} is not under Args"


def faults_of(value):
    docstring = inspect.cleandoc(value.__doc__ or "")
    examples = re.findall(r"(?ms)^Examples?:\n.*?```python\n(.*?)^ *```", docstring)
    if not examples:
        yield "it has no Example with a python block"
    for example in examples:
        ast.parse(textwrap.dedent(example))
    if not inspect.isclass(value):
        yield from faults_of_arguments(value, docstring)
        return
    # Nobody constructs an abstract class, and a dataclass describes its fields one by one.
    has_own_constructor = getattr(value.__init__, "__module__", "").startswith("accel")
    if has_own_constructor and not (inspect.isabstract(value) or dataclasses.is_dataclass(value)):
        yield from faults_of_arguments(value.__init__, f"{docstring}\n{value.__init__.__doc__}")
    for name, member in vars(value).items():
        is_method = inspect.isroutine(member) or isinstance(member, property)
        if is_method and not name.startswith("_") and not inspect.getdoc(getattr(value, name)):
            yield f"{name} has no docstring"


@pytest.mark.parametrize("name", EXPORTED)
def test_it_has_typed_and_described_arguments_and_an_example(name):
    assert list(faults_of(EXPORTED[name])) == []


def test_a_bare_function_is_caught():
    def train(model, *, steps: int, **options: object):
        """Train.

        Args:
            model: What to train.
            options: The rest.
        """

    assert list(faults_of(train)) == [
        "it has no Example with a python block",
        "model has no type",
        "steps is not under Args",
        "**options hides its keywords from an editor",
    ]


def test_the_reference_has_every_exported_name():
    listed = set(re.findall(r"(?m)^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8")))
    assert [name for name in EXPORTED if not {name, name.rpartition(".")[0]} & listed] == []


def test_the_manual_and_the_examples_import_only_exported_names():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]
    taught = {
        f"{module}.{name.strip()}"
        for page in pages
        for module, names in re.findall(r"\bfrom (accel[\w.]*) import ([\w, ]+)", page.read_text("utf-8"))
        for name in names.split(",")
        if module.partition(".")[0] == "accel"
    }
    assert taught and taught - EXPORTED.keys() - set(PACKAGES) == set()
