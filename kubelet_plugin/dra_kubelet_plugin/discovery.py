"""Asks NVML for the node's GPUs. One that fails is skipped with a reason, and the others work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

from dra_api.amounts import MIB
from dra_kubelet_plugin.driver import NoDriver

T = TypeVar("T")

ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
}


@dataclass(frozen=True, slots=True)
class Card:
    uuid: str
    index: int
    minor: int
    product: str
    memory_mib: int  # without what the driver reserves
    architecture: str
    compute_capability: str
    driver_version: str
    cuda_version: str
    pci_address: str
    numa_node: int | None = None
    nvlink_group: int | None = None  # the lowest index among the cards that NVLink joins it to

    def is_named(self, name: str) -> bool:
        """By its index, its UUID, or its PCI address with a domain of any width or none."""
        name = name.strip().lower()
        bus = self.pci_address
        return name in (str(self.index), self.uuid.lower(), bus, f"0000{bus}", bus.removeprefix("0000:"))


@dataclass(frozen=True)
class Discovered:
    cards: tuple[Card, ...] = ()
    skipped: tuple[str, ...] = ()


class _Unusable(Exception):
    pass


def start_nvml() -> None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise NoDriver(
            f"NVML doesn't start: {error}. Check that `nvidia-smi` works on this machine."
        ) from error


def discover() -> Discovered:
    """NVML must be started."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Discovered((), (f"NVML can't list the GPUs: {error}",))
    cards, skipped = [], []
    for index in range(count):
        try:
            cards.append(_describe(index, count))
        except (pynvml.NVMLError, _Unusable) as error:
            skipped.append(f"GPU {index} is skipped: {error}")
    return Discovered(tuple(cards), tuple(skipped))


def _describe(index: int, count: int) -> Card:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    if _optional(lambda: pynvml.nvmlDeviceGetMigMode(device)[0]):
        raise _Unusable("it is in MIG mode, and MIG instances are not offered")
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return Card(
        uuid=pynvml.nvmlDeviceGetUUID(device),
        index=index,
        minor=pynvml.nvmlDeviceGetMinorNumber(device),
        product=pynvml.nvmlDeviceGetName(device),
        memory_mib=_usable_memory(device) // MIB,
        architecture=ARCHITECTURES.get(
            _optional(lambda: pynvml.nvmlDeviceGetArchitecture(device)) or 0, "Unknown"
        ),
        compute_capability="{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(device)),
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}",
        pci_address=pynvml.nvmlDeviceGetPciInfo(device).busId[-12:].lower(),
        numa_node=_optional(lambda: pynvml.nvmlDeviceGetNumaNodeId(device)),
        nvlink_group=_nvlink_group(device, index, count),
    )


def _usable_memory(device: Any) -> int:
    if memory := _optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)):
        return int(memory.total - memory.reserved)
    raise _Unusable("NVML gives no memory figure for it")


def _nvlink_group(device: Any, index: int, count: int) -> int | None:
    def linked(other: int) -> bool:
        peer = pynvml.nvmlDeviceGetHandleByIndex(other)
        status = pynvml.nvmlDeviceGetP2PStatus(device, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)

    try:
        first = next((other for other in range(count) if other != index and linked(other)), None)
    except pynvml.NVMLError:  # the peer's fault, perhaps
        return None
    return None if first is None else min(first, index)


def _optional(query: Callable[[], T]) -> T | None:
    try:
        return query()
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return None
