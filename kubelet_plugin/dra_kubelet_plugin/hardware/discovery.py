"""Asks NVML for the node's GPUs. One that fails is skipped with a reason, and the others work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import pynvml

from dra_api.amounts import MIB
from dra_api.fit import why_no_swap
from dra_api.objects.slices import gpu_names
from dra_kubelet_plugin.hardware.driver import NoDriver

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


class Instance(NamedTuple):
    """Of MIG."""

    parent_uuid: str
    gpu_instance: int
    compute_instance: int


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
    memory_is_configured: bool = False
    instance: Instance | None = (
        None  # the other facts, apart from its UUID, name and memory, are its parent's
    )

    @property
    def physical_uuid(self) -> str:
        return self.instance.parent_uuid if self.instance else self.uuid

    def why_no_swap(self) -> str:
        return why_no_swap(self.compute_capability, self.instance is not None, self.memory_is_configured)

    def is_named(self, name: str) -> bool:
        return name.strip().lower() in gpu_names(
            self.index, (self.uuid, self.physical_uuid), self.pci_address
        )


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


def discover(unified_memory_mib: int | None = None) -> Discovered:
    """NVML must be started."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Discovered((), (f"NVML can't list the GPUs: {error}",))
    cards: list[Card] = []
    skipped = []
    for index in range(count):
        try:
            cards += _devices(index, count, unified_memory_mib)
        except (pynvml.NVMLError, _Unusable) as error:
            skipped.append(f"GPU {index} is skipped: {error}")
    return Discovered(tuple(cards), tuple(skipped))


def _devices(index: int, count: int, unified_memory_mib: int | None) -> list[Card]:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    card = _describe(device, index, count)
    if optional(lambda: pynvml.nvmlDeviceGetMigMode(device)[0]):
        if instances := list(_instances(device, card)):
            return instances
        raise _Unusable("it is in MIG mode and has no instances. Create some with `nvidia-smi mig`")
    if memory_mib := _usable_mib(device) or unified_memory_mib:
        return [replace(card, memory_mib=memory_mib, memory_is_configured=not _usable_mib(device))]
    raise _Unusable(
        "NVML gives no memory figure for it. Set the chart value unifiedMemory to what pods may have"
    )


def _instances(device: Any, parent: Card) -> Iterator[Card]:
    seen = set()
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
        try:
            child = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, slot)
        except pynvml.NVMLError_NotFound:
            continue
        ids = (pynvml.nvmlDeviceGetGpuInstanceId(child), pynvml.nvmlDeviceGetComputeInstanceId(child))
        # Compute instances of one GPU instance have its memory in common, so only the first can be offered.
        if ids[0] not in seen and (memory_mib := _usable_mib(child)):
            seen.add(ids[0])
            own = {"uuid": pynvml.nvmlDeviceGetUUID(child), "product": pynvml.nvmlDeviceGetName(child)}
            yield replace(parent, **own, memory_mib=memory_mib, instance=Instance(parent.uuid, *ids))


def _describe(device: Any, index: int, count: int) -> Card:
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return Card(
        uuid=pynvml.nvmlDeviceGetUUID(device),
        index=index,
        minor=pynvml.nvmlDeviceGetMinorNumber(device),
        product=pynvml.nvmlDeviceGetName(device),
        memory_mib=0,
        architecture=ARCHITECTURES.get(
            optional(lambda: pynvml.nvmlDeviceGetArchitecture(device)) or 0, "Unknown"
        ),
        compute_capability="{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(device)),
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}",
        pci_address=pynvml.nvmlDeviceGetPciInfo(device).busId[-12:].lower(),
        numa_node=optional(lambda: pynvml.nvmlDeviceGetNumaNodeId(device)),
        nvlink_group=_nvlink_group(device, index, count),
    )


def _usable_mib(device: Any) -> int | None:
    memory = optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2))
    return None if memory is None else int(memory.total - memory.reserved) // MIB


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


def optional(query: Callable[[], T]) -> T | None:
    """None where this card or this driver can't say."""
    try:
        return query()
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return None
