"""The kernel cache, on a one-line library, and what happens without a compiler."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from accel import ops
from accel.backends import build
from accel.backends.cpu import CpuAccelerator, library
from accel.ops import reference


@pytest.fixture
def cache(tmp_path, monkeypatch):
    sources = tmp_path / "native"
    sources.mkdir()
    (sources / "answer.cpp").write_text(
        'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    )
    monkeypatch.setattr(library, "KERNELS", replace(library.KERNELS, files=(sources / "answer.cpp",)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    library.functions.cache_clear()
    yield tmp_path / "a cache" / "accel"
    library.functions.cache_clear()


def test_builds_at_once_leave_one_file_that_needs_no_compiler(cpu_kernels, cache, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: build.load_library(library.KERNELS).answer(), range(3))) == [42] * 3
    assert list(cache.iterdir()) == [build.cached_path(library.KERNELS)]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert library.why_absent() is None
    assert build.load_library(library.KERNELS).answer() == 42


def test_file_cut_short_is_built_again(cpu_kernels, cache):
    build.load_library(library.KERNELS)
    path = build.cached_path(library.KERNELS)
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[:5000])
    assert build.load_library(library.KERNELS).answer() == 42
    assert path.stat().st_size == len(whole)


def test_cache_that_cannot_be_written_is_done_without(cpu_kernels, cache):
    cache.parent.write_text("a file where the folder should be")
    assert build.load_library(library.KERNELS).answer() == 42


def test_other_sources_or_another_processor_get_their_own_file(cache, monkeypatch):
    paths = {build.cached_path(library.KERNELS)}
    paths.add(build.cached_path(replace(library.KERNELS, version="newer")))
    library.KERNELS.files[0].write_text("// changed")
    paths.add(build.cached_path(library.KERNELS))
    other = replace(build.describe_processor(), features=frozenset({"sse2"}))
    monkeypatch.setattr(build, "describe_processor", lambda: other)
    assert len(paths | {build.cached_path(library.KERNELS)}) == 4


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-compiler", "no C.. compiler"), ("false", "false failed")]
)
def test_without_a_working_compiler_one_warning_and_the_plain_forms(cache, monkeypatch, compiler, cause):
    monkeypatch.delenv(library.SWITCH, raising=False)
    monkeypatch.setenv("CXX", compiler)
    hw, x = CpuAccelerator(), torch.linspace(-3, 3, 50)
    with pytest.warns(UserWarning, match=f"{cause}.*ACCEL_CPU_KERNELS=0") as caught:
        assert [hw.kernel("gelu")(x), hw.kernel("gelu")(x)] == [NotImplemented] * 2
    assert len(caught) == 1
    assert torch.equal(ops.gelu(x), reference.gelu(x))
    assert hw.versions()["cpu kernels"].startswith("not in use")


@pytest.mark.filterwarnings("error")
def test_switch_turns_them_off_quietly(cache, monkeypatch):
    monkeypatch.setenv(library.SWITCH, "0")
    hw = CpuAccelerator()
    assert (hw.kernel("gelu"), hw.capabilities.fused_kernels) == (None, frozenset())
    assert not library.takes(torch.ones(1))
    assert not cache.exists()


class Activations(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return ops.gelu(torch.linspace(-3, 3, 100_000))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_worker_can_use_them_after_the_parent_has(cpu_kernels):
    torch.set_num_threads(2)
    here = Activations()[0]
    loader = torch.utils.data.DataLoader(
        Activations(), None, num_workers=1, timeout=60, multiprocessing_context="fork"
    )
    assert torch.equal(next(iter(loader)), here)
