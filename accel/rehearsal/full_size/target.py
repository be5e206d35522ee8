"""The simulator, and the launcher's variables, that make a process the first rank of a planned job."""

from accel.backends.selection import SIMULATORS
from accel.errors import SettingsError
from accel.plan.machine import Machine
from accel.simulators import npu
from accel.simulators.profiles import DEVICES_VARIABLE, MAX_DEVICES, MEMORY_VARIABLE, PROFILE_VARIABLE

# By backend and whether it has bf16.
_PROFILES = {("cuda", True): "a100", ("cuda", False): "v100", ("npu", True): "910b2", ("npu", False): "910a"}
_HOPPERS = ("H100-", "H200-")


def simulator_of(machine: Machine) -> str:
    return next(name for name, backend in SIMULATORS.items() if backend == machine.backend)


def environment_of(machine: Machine) -> dict[str, str | None]:
    if machine.local_size > MAX_DEVICES:
        raise SettingsError(
            f"A simulated node has at most {MAX_DEVICES} devices. Lower devices_per_node in the profile."
        )
    profile = _PROFILES[machine.backend, machine.capabilities.native_bf16]
    is_hopper = profile == "a100" and machine.capabilities.hardware.startswith(_HOPPERS)
    return {
        PROFILE_VARIABLE: "h100" if is_hopper else profile,
        MEMORY_VARIABLE: str(machine.device_memory),
        DEVICES_VARIABLE: None,
        npu.STAND_IN_VARIABLE: None,
        "WORLD_SIZE": str(machine.world_size),
        "LOCAL_WORLD_SIZE": str(machine.local_size),
        # By these, libraries know that torchrun has started the other ranks.
        "GROUP_RANK": "0",
        "TORCHELASTIC_RUN_ID": "rehearsal",
    }
