import pytest

from accel.backends.processor import native_halves


@pytest.mark.parametrize(
    ("features", "limit", "expected"),
    [
        ({"avx2"}, "", set()),
        ({"avx512_bf16"}, "", {"bf16"}),
        ({"amx_bf16", "amx_fp16"}, "ALL", {"bf16", "fp16"}),
        ({"amx_bf16", "amx_fp16"}, "avx2", set()),
    ],
)
def test_a_half_format_is_native_only_with_usable_instructions(monkeypatch, features, limit, expected):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert native_halves(frozenset(features)) == expected
