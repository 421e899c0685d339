"""The node's driver and cards as last seen. A node with neither yet picks them up later."""

import logging
from dataclasses import dataclass, field

from dra_kubelet_plugin.checkpoint import Checkpoint
from dra_kubelet_plugin.devices import assign_names
from dra_kubelet_plugin.discovery import Card, discover, start_nvml
from dra_kubelet_plugin.driver import Driver, NoDriver, find_driver
from dra_kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    driver: Driver | None = None
    cards: dict[str, Card] = field(default_factory=dict)  # by device name
    problems: tuple[str, ...] = ()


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
            except NoDriver as error:
                return Hardware(problems=(str(error),))
        found, record = discover(), self._checkpoint.node
        names = assign_names(found.cards, record.names)
        self._checkpoint.save_node(record.model_copy(update={"names": names}))
        return Hardware(driver, {names[card.uuid]: card for card in found.cards}, found.skipped)
