"""The pytest plug-in: one run of a test per backend. It loads no torch until a test asks for a backend."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import accel
from accel.backends import get_accelerator, selection
from accel.backends.capabilities import Capabilities
from accel.errors import AccelError, suggest
from accel.simulators import startup

if TYPE_CHECKING:
    from accel.backends.base import Accelerator
    from accel.backends.redirect import Redirection

_VARIABLE = "ACCEL_TEST_BACKENDS"
_PROPERTY = "accel_backend"
_USED = "accel_device_used"
_OUTCOMES = ("passed", "failed", "skipped", "xfailed")
_BACKENDS = pytest.StashKey[list[str]]()
_LEFT_OUT = pytest.StashKey[list[str]]()
_REDIRECTION: pytest.StashKey[Redirection] = pytest.StashKey()
_DTYPES = ("fp64", "fp32", "bf16", "fp16")
_FLAGS = tuple(field.name for field in dataclasses.fields(Capabilities) if field.type is bool)


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "backends for the accelerator fixture, such as cpu,sim-npu; auto is the one accel would pick"
    parser.getgroup("accel").addoption("--accel-backends", metavar="NAMES", help=f"{meaning} ({_VARIABLE})")
    parser.getgroup("accel").addoption(
        "--accel-redirect-cuda",
        action="store_true",
        help="send the tests' CUDA calls to the one backend named",
    )
    parser.addini("accel_backends", meaning, default="auto")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A simulator loads with torch, so that conftest files, test modules and libraries find its device."""
    startup.stay_quiet_at_exit()
    named = _named(getattr(early_config.known_args_namespace, "accel_backends", None))
    names = _listed(early_config, named)
    simulators = [name for name in names if name in selection.SIMULATORS]
    gives_way = named is None and "auto" in names and selection.has_device_files()
    if simulators and not gives_way:
        alone = set(names) == {simulators[0]}
        if alone:
            os.environ["ACCEL_BACKEND"] = simulators[0]
        startup.load_with_torch(simulators[0], whole_process=alone)
    if getattr(early_config.known_args_namespace, "accel_redirect_cuda", False):
        _redirect_cuda(early_config, names if named is not None or len(names) == 1 else ["auto"])


def _redirect_cuda(config: pytest.Config, backends: list[str]) -> None:
    """Before conftest files and test modules, whose skip marks ask for CUDA as they are imported."""
    if len(backends) != 1:
        raise pytest.UsageError(
            "--accel-redirect-cuda sends CUDA to one backend. Name one in --accel-backends."
        )
    if backends != ["auto"]:
        os.environ["ACCEL_BACKEND"] = backends[0]
    try:
        get_accelerator()  # A simulator loads before torch, which the redirection imports.
        config.stash[_REDIRECTION] = accel.redirect_cuda()
    except AccelError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(config.stash[_REDIRECTION].undo)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "accel_requires(*capabilities, devices=1, engine=None, **values): skip on backends that lack them",
    )
    config.pluginmanager.register(_ResultTable(), "accel-result-table")


def pytest_sessionstart(session: pytest.Session) -> None:
    # A backend named for this run must be there, whichever tests are selected.
    if _named_for_this_run(session.config) is not None:
        _backends(session.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    own_list = any(
        "accelerator" in str(mark.args[:1]) for mark in metafunc.definition.iter_markers("parametrize")
    )
    if _uses_our_fixture(metafunc.definition) and not own_list:
        try:
            metafunc.parametrize("accelerator", _backends(metafunc.config), indirect=True)
        except pytest.UsageError as error:
            pytest.fail(str(error), pytrace=False)


@pytest.fixture
def accelerator(request: pytest.FixtureRequest, _accel_plugin: None) -> Iterator[Accelerator]:
    """Each chosen backend in turn. It is also what `accel.get_accelerator()` and child processes select."""
    with pytest.MonkeyPatch.context() as patch:
        if hasattr(request, "param"):
            patch.setenv("ACCEL_BACKEND", request.param)
        hw = get_accelerator()
        _skip_unless_capable(request.node, hw)
        yield hw


@pytest.fixture
def _accel_plugin() -> None:
    """Tells our `accelerator` from a project's own fixture of that name, which must be left alone."""


@pytest.fixture
def on_ranks(accelerator: Accelerator) -> Callable[..., list[Any]]:
    """`run_ranks` on this test's backend. It skips where there are fewer devices than ranks."""
    from accel.testing.processes import run_ranks

    def run(function: Callable[..., Any], world_size: int, *args: Any, **options: Any) -> list[Any]:
        if reason := _too_few_devices(accelerator, world_size):
            pytest.skip(reason)
        return run_ranks(function, world_size, *args, backend=accelerator.name, **options)

    return run


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("accel_requires") and not _uses_our_fixture(item):
        _skip_unless_capable(item, get_accelerator())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    backend = getattr(getattr(item, "callspec", None), "params", {}).get("accelerator")
    if _uses_our_fixture(item) and isinstance(backend, str):
        # Properties reach the controlling process under pytest-xdist, and JUnit reports.
        report.user_properties.append((_PROPERTY, backend))
        if backend in selection.SIMULATORS and (startup.device_was_used() or "on_ranks" in item.fixturenames):  # type: ignore[attr-defined]
            report.user_properties.append((_USED, True))


class _ResultTable:
    def __init__(self) -> None:
        self.outcomes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self.simulator_was_used = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        backend = dict(report.user_properties).get(_PROPERTY)
        self.simulator_was_used |= _USED in dict(report.user_properties)
        if backend and (report.when == "call" or not report.passed):
            expected = report.skipped and hasattr(report, "wasxfail")
            self.outcomes[str(backend)][report.nodeid] = "xfailed" if expected else report.outcome

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if redirection := terminalreporter.config.stash.get(_REDIRECTION, None):
            terminalreporter.section("accel redirected CUDA")
            # Under pytest-xdist the calls are the workers', and this process has seen none.
            has_workers = terminalreporter.config.pluginmanager.has_plugin("dsession")
            terminalreporter.line(f"to {redirection.accelerator.name}" if has_workers else str(redirection))
        if not self.outcomes:
            return
        width = max(map(len, ["backend", *self.outcomes]))
        terminalreporter.section("accel backends")
        terminalreporter.line(
            f"{'backend':{width}}" + "".join(f"{name:>9}" for name in _OUTCOMES) + "  hardware"
        )
        for backend, tests in self.outcomes.items():
            counts = Counter(tests.values())
            hardware = selection.why_unavailable(backend) or get_accelerator(backend).capabilities.hardware
            cells = "".join(f"{counts[name]:>9}" for name in _OUTCOMES)
            terminalreporter.line(f"{backend:{width}}{cells}  {hardware}", red=bool(counts["failed"]))
        for backend in self.outcomes.keys() & selection.SIMULATORS.keys():
            if selection.why_unavailable(backend):
                continue
            terminalreporter.line(f"{backend} ran under {get_accelerator(backend).capabilities.simulation}.")
            if not self.simulator_was_used:
                terminalreporter.line(
                    f"No operator ran on the device of {backend} in pytest's process.", red=True
                )
        for backend in terminalreporter.config.stash.get(_LEFT_OUT, []):
            terminalreporter.line(f"{backend} cannot share a process with a real device: run it by name.")


def _uses_our_fixture(item: pytest.Item) -> bool:
    return "_accel_plugin" in getattr(item, "fixturenames", ())


def _named_for_this_run(config: pytest.Config) -> str | None:
    return _named(config.getoption("accel_backends"))


def _listed(config: pytest.Config, named: str | None) -> list[str]:
    return (config.getini("accel_backends") if named is None else named).lower().replace(",", " ").split()


def _named(option: str | None) -> str | None:
    return option if option is not None else os.environ.get(_VARIABLE, "").strip() or None


def _backends(config: pytest.Config) -> list[str]:
    if _BACKENDS not in config.stash:
        named = _named_for_this_run(config)
        names = _listed(config, named)
        if not names:
            raise pytest.UsageError("The list of accel backends is empty. Name some: cpu,sim-npu.")
        try:
            if named is None and "auto" in names and _has_real_accelerator():
                config.stash[_LEFT_OUT] = [name for name in names if name in selection.SIMULATORS]
                names = [name for name in names if name not in selection.SIMULATORS]
            config.stash[_BACKENDS] = list(dict.fromkeys(map(_available, names)))
        except AccelError as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_BACKENDS]


def _has_real_accelerator() -> bool:
    hw = get_accelerator()
    return hw.device_type != "cpu" and not hw.capabilities.simulated


def _available(name: str) -> str:
    hw = get_accelerator(name)
    return hw.name if name == "auto" else name


def _too_few_devices(hw: Accelerator, wanted: int) -> str | None:
    if hw.capabilities.shared_device or hw.device_count() >= wanted:
        return None
    return f"needs {wanted} devices, and {hw.name} has {hw.device_count()}"


def _skip_unless_capable(item: pytest.Item, hw: Accelerator) -> None:
    facts = {field.name: getattr(hw.capabilities, field.name) for field in dataclasses.fields(Capabilities)}
    for mark in item.iter_markers("accel_requires"):
        values = dict(mark.kwargs)
        reasons = [_too_few_devices(hw, values.pop("devices", 1))]
        reasons.append(hw.capabilities.unsupported_engines.get(values.pop("engine", None)))
        for names, known in ((mark.args, (*_DTYPES, *_FLAGS)), (values, tuple(facts))):
            for name in names:
                if name not in known:
                    message = f"accel_requires knows no {name!r}.{suggest(str(name), known)}"
                    pytest.fail(f"{message} Use one of {', '.join(known)}.", pytrace=False)
        for name in mark.args:
            if not (name in hw.capabilities.dtypes or facts.get(name)):
                reasons.append(f"needs {name}, which {hw.name} ({hw.capabilities.hardware}) lacks")
        for name, value in values.items():
            if facts[name] != value:
                reasons.append(f"needs {name}={value!r}, and {hw.name} has {facts[name]!r}")
        if any(reasons):
            pytest.skip("; ".join(filter(None, reasons)))
