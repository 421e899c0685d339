"""Notices that a card has failed or recovered. Faults are in the checkpoint, so a restart keeps them."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from dra_kubelet_plugin.checkpoint import Fault
from dra_kubelet_plugin.hardware.discovery import optional

log = logging.getLogger(__name__)

# A program's own faults, such as a bad address, which leave the card as it was.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
QUIET_SECONDS = 15  # the driver may take a moment to say that a card needs a reset
_WATCHED = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
_ECC = "it has an uncorrectable ECC error"


class Health:
    """Cards go by their physical UUID."""

    def __init__(self, on_event: Callable[[], None]) -> None:
        self._on_event = on_event
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._reported: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._events: Any = None
        self._seen: set[str] = set()
        self._registered: set[str] = set()

    def check(self, present: Collection[str], faults: dict[str, Fault]) -> dict[str, Fault]:
        """Returns the faults that stand now."""
        self._seen.update(present)
        faults = {uuid: fault for uuid, fault in faults.items() if not self._has_recovered(uuid, fault)}
        while not self._reported.empty():
            uuid, reason = self._reported.get()
            faults[uuid] = self._fault(reason)
        for uuid in self._seen - faults.keys():
            try:
                device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                self._register(uuid, device)
                if _ecc_errors(device):
                    faults[uuid] = self._fault(_ECC)
            except pynvml.NVMLError as error:
                self._registered.discard(uuid)
                faults[uuid] = self._fault(f"NVML has lost it ({error})", needs_reset=False)
        return faults

    def _fault(self, reason: str, needs_reset: bool = True) -> Fault:
        return Fault(reason=reason, boot_id=self._boot_id, time=time.time(), needs_reset=needs_reset)

    def _has_recovered(self, uuid: str, fault: Fault) -> bool:
        if fault.boot_id != self._boot_id:
            return True  # a card that is still faulty is found so again
        try:
            device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            action, errors = _recovery_action(device), _ecc_errors(device)
        except pynvml.NVMLError:
            return False
        if not fault.needs_reset:
            return not (action or errors)
        # Where the driver can't say, only a reboot shows that an Xid is dealt with.
        shown = action is not None or fault.reason == _ECC
        return shown and not (action or errors) and time.time() > fault.time + QUIET_SECONDS

    def _register(self, uuid: str, device: Any) -> None:
        if uuid in self._registered:
            return
        self._registered.add(uuid)
        if not (types := (optional(lambda: pynvml.nvmlDeviceGetSupportedEventTypes(device)) or 0) & _WATCHED):
            log.warning("%s reports no Xid events, so only ECC errors and its loss are noticed", uuid)
            return
        if self._events is None:
            self._events = pynvml.nvmlEventSetCreate()
            threading.Thread(target=self._listen, name="health", daemon=True).start()
        optional(lambda: pynvml.nvmlDeviceRegisterEvents(device, types, self._events))

    def _listen(self) -> None:
        while True:
            try:
                with suppress(pynvml.NVMLError_Timeout):
                    self._hear(pynvml.nvmlEventSetWait_v2(self._events, 5000))
            except pynvml.NVMLError:  # a lost card, which `check` finds
                time.sleep(1)

    def _hear(self, event: Any) -> None:
        uuid, is_xid = (
            pynvml.nvmlDeviceGetUUID(event.device),
            event.eventType == pynvml.nvmlEventTypeXidCriticalError,
        )
        if is_xid and event.eventData in APPLICATION_XIDS:
            log.info("a program on %s raised Xid %d", uuid, event.eventData)
            return
        self._reported.put((uuid, f"it raised Xid {event.eventData}" if is_xid else _ECC))
        self._on_event()


def _ecc_errors(device: Any) -> int:
    """Since the card's last reset."""
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return optional(lambda: int(pynvml.nvmlDeviceGetTotalEccErrors(device, *kind))) or 0


def _recovery_action(device: Any) -> int | None:
    values = optional(
        lambda: pynvml.nvmlDeviceGetFieldValues(device, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    )
    return int(values[0].value.uiVal) if values and values[0].nvmlReturn == pynvml.NVML_SUCCESS else None
