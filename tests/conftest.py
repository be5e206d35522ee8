import os
import sys
from pathlib import Path

import pytest

from accel.backends.selection import SIMULATORS, has_device_files, why_unavailable
from accel.simulators import packages
from accel.testing import processes

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# `--precision auto` must mean fp32 on every processor, for the tests that compare curves.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")


def named_backends(config):
    named = config.getoption("accel_backends") or os.environ.get("ACCEL_TEST_BACKENDS", "")
    return named.replace(",", " ").split()


def pytest_configure(config):
    # Only the stand-in steps aside for other backends' tests. The real torch_npu runs where it is named.
    if not named_backends(config):
        os.environ["ACCEL_SIM_STAND_IN"] = "1"
    # Dozens of launches use DeepSpeed, which takes seconds to import. It picks its device type at import.
    if not (has_device_files() or SIMULATORS.keys() & named_backends(config)):
        processes._PRELOADED.append("deepspeed")


@pytest.fixture(scope="session", autouse=True)
def private_data_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    (cache / "simulators").symlink_to(packages.cache_folder())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_CACHE", str(cache))
        yield


@pytest.fixture(scope="module", autouse=True)
def no_process_group_left():
    """A sharding engine on one process makes a group of one, which later modules would take for their job."""
    yield
    if world := sys.modules.get("accel.parallel.world"):
        world.leave()


@pytest.fixture
def backend(accelerator):
    """The backend's name, for the long matrices. They run on a simulator only where it is named."""
    return accelerator.name


@pytest.fixture
def needs_sim_npu():
    if problem := why_unavailable("sim-npu"):
        pytest.skip(f"sim-npu cannot run: {problem}")


def pytest_addoption(parser):
    parser.addoption("--all-sizes", action="store_true", help="run the matrices at every world size")


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        case = getattr(getattr(item, "callspec", None), "params", {})
        simulated = case.get("accelerator") in SIMULATORS
        if "backend" not in item.fixturenames:
            return False
        if simulated and not named_backends(config):
            return True
        if "world_size" not in case or config.getoption("all_sizes"):
            return False
        # The simulators and the CPU share the sizes out. A real card takes all that it has devices for.
        two = case["world_size"] == 2
        return not two if simulated else two and case.get("accelerator") == "cpu"

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def unavailable(reason):
    """Skip on a developer's machine; in CI a missing resource is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        # Also under .ci/run, since it holds other people's files and no clone has it.
        pytest.skip("needs the data folder ../shared/data beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def hub_model():
    """A function from a Hugging Face name to its downloaded folder."""
    from huggingface_hub import snapshot_download

    def download(name):
        try:
            return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))
        except Exception as error:
            unavailable(f"needs {name} from the Hugging Face hub: {type(error).__name__}")

    return download
