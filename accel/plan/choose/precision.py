"""Choosing the number format."""

from accel.errors import SettingsError
from accel.plan.draft import Draft
from accel.plan.engines import ENGINES

_DYNAMIC_SCALE = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "loss_scale_hysteresis")


def dtype_of(precision: str) -> str:
    return precision.removesuffix("-master")


def choose_precision(draft: Draft) -> None:
    capabilities, settings = draft.capabilities, draft.settings
    hardware = capabilities.hardware
    native = [
        dtype
        for dtype, is_native in (("bf16", capabilities.native_bf16), ("fp16", capabilities.native_fp16))
        if is_native and dtype in capabilities.dtypes
    ]
    dtype = dtype_of(settings.precision)
    if settings.precision == "auto":
        engine = ENGINES.get(settings.engine)
        refused = draft.machine.library(engine.library).lacks if engine and engine.library else {}
        if native and native[0] in refused:
            next_best = next((half for half in native if half not in refused), "fp32")
            draft.choose("precision", next_best, refused[native[0]].rstrip("."))
        elif "bf16" in native:
            draft.choose("precision", "bf16", f"{hardware} computes bf16 natively")
        elif native:
            lack = "only emulates" if "bf16" in capabilities.dtypes else "has no"
            draft.choose("precision", "fp16", f"{hardware} computes fp16 natively, and {lack} bf16")
        else:
            draft.choose("precision", "fp32", f"{hardware} computes neither bf16 nor fp16 natively")
    elif dtype not in capabilities.dtypes:
        raise SettingsError(
            f"{draft.as_written('precision')} needs {dtype}, and {hardware} has none. "
            f"Use --precision {(native or ['fp32'])[0]}, or auto."
        )
    elif dtype != "fp32" and dtype not in native:
        draft.notes.append(f"{hardware} only emulates {dtype}, which is slower than fp32.")


def check_precision_settings(draft: Draft) -> None:
    settings, capabilities = draft.settings, draft.capabilities
    if dtype_of(settings.precision) != "fp16":
        draft.no_effect(f"{settings.precision} needs no loss scale", "loss_scale", *_DYNAMIC_SCALE)
    elif settings.loss_scale:
        draft.no_effect("the loss scale is fixed", *_DYNAMIC_SCALE)
    elif settings.min_loss_scale > settings.initial_loss_scale:
        raise SettingsError(
            f"{draft.as_written('min_loss_scale')} is above {draft.as_written('initial_loss_scale')}. "
            "Lower the first."
        )
    if settings.tf32 and not capabilities.tf32:
        draft.choose("tf32", False, f"{capabilities.hardware} has no TF32")
        draft.no_effect(f"{capabilities.hardware} has no TF32", "tf32")
    elif capabilities.tf32 and not settings.tf32 and settings.precision == "fp32":
        draft.choose(
            "tf32", False, "exact fp32 gives every backend's run; --tf32 is faster, with 10 bits of mantissa"
        )
    if settings.compile and not capabilities.compile:
        raise SettingsError(f"torch.compile does not run on {capabilities.hardware}. Drop --compile.")
    if settings.offload_activations and capabilities.host_memory:
        draft.notes.append("--offload-activations saves nothing here: the device's memory is the host's.")
