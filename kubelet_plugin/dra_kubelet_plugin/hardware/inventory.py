"""The node's driver and cards as last seen. A node with neither yet picks them up later."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from dra_api.objects.meta import Json
from dra_kubelet_plugin.checkpoint import Checkpoint
from dra_kubelet_plugin.hardware.discovery import Card, discover, start_nvml
from dra_kubelet_plugin.hardware.driver import Driver, NoDriver, find_driver
from dra_kubelet_plugin.hardware.edits import driver_edits
from dra_kubelet_plugin.offer.devices import assign_names
from dra_kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    driver: Driver | None = None
    cards: dict[str, Card] = field(default_factory=dict)  # by device name
    problems: tuple[str, ...] = ()
    edits: Json = field(default_factory=dict)  # of CDI: what every container needs of the driver


class Inventory:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        self._settings, self._checkpoint = settings, checkpoint
        self.hardware = Hardware()

    def refresh(self) -> bool:
        """Returns whether anything changed."""
        before, self.hardware = self.hardware, self._look()
        for problem in self.hardware.problems:
            if problem not in before.problems:
                log.log(logging.WARNING if self.hardware.driver else logging.INFO, "%s", problem)
        return self.hardware != before

    def _look(self) -> Hardware:
        if (driver := self.hardware.driver) is None:
            try:
                driver = find_driver(self._settings.host_root, self._settings.driver_root)
                driver.load_nvml()
                start_nvml()
                driver.create_control_nodes()
            except NoDriver as error:
                return Hardware(problems=(str(error),))
        found, record = discover(self._settings.unified_memory_mib), self._checkpoint.node
        names = assign_names(found.cards, record.names)
        self._checkpoint.save_node(record.model_copy(update={"names": names}))
        cards = {names[card.uuid]: card for card in found.cards}
        return Hardware(
            driver, cards, (*found.skipped, *_cautions(driver, found.cards)), driver_edits(driver)
        )


def _cautions(driver: Driver, cards: tuple[Card, ...]) -> Iterator[str]:
    if cards and "nvidia-uvm" not in driver.control_nodes():
        yield "/dev/nvidia-uvm is missing, so CUDA won't start. Run `nvidia-modprobe -u -c 0` on the node."
    for card in cards:
        if card.memory_is_configured:
            yield (
                f"GPU {card.index} is offered with the configured {card.memory_mib}Mi. "
                "Pods' own RAM comes from the same pool, "
                "so reserve that amount in the kubelet's systemReserved."
            )
