"""Puts the plugin's parts together, and keeps what it publishes in step with the node."""

import logging
import threading

from dra_api.errors import AliquotError
from dra_api.kube.client import CLAIMS, Api, ApiError
from dra_api.objects.claims import Claim
from dra_api.probes import serving_probes
from dra_hook.governor import Governor
from dra_kubelet_plugin.checkpoint import Checkpoint
from dra_kubelet_plugin.devices import slice_specs
from dra_kubelet_plugin.inventory import Inventory
from dra_kubelet_plugin.preparer import Preparer
from dra_kubelet_plugin.publisher import Publisher
from dra_kubelet_plugin.server import DraService, Registration, serving
from dra_kubelet_plugin.settings import Settings

log = logging.getLogger(__name__)

LOOK_SECONDS = 5


class Plugin:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        self._checkpoint = Checkpoint(settings.state_dir)
        self._governor = Governor()
        self._inventory = Inventory(settings, self._checkpoint)
        self._preparer = Preparer(settings, self._checkpoint, self._inventory, self._governor)
        self._publisher = Publisher(api, settings.node)
        self._must_rebuild = bool(self._checkpoint.set_aside)

    def run(self, port: int, stop: threading.Event) -> None:
        settings = self._settings
        if settings.allocator == "scheduler":
            self._publisher.check_consumable_capacity()
        self._reconcile()
        governing = threading.Thread(target=self._governor.run, args=(stop,), name="governor", daemon=True)
        governing.start()
        self._publisher.start()
        registration = Registration(settings.service_socket)
        with (
            serving_probes(port, alive=governing.is_alive, ready=lambda: registration.registered),
            serving(settings, DraService(self._api, self._preparer, settings.node), registration),
        ):
            while not stop.wait(LOOK_SECONDS):
                self._reconcile()
        self._publisher.stop()

    def _reconcile(self) -> None:
        settings = self._settings
        try:
            if self._inventory.refresh():
                self._preparer.restore()
            if self._must_rebuild and self._inventory.hardware.driver:
                self._rebuild_checkpoint()
            cards = self._inventory.hardware.cards
            self._publisher.publish(slice_specs(settings.node, cards, settings.allocator, self._draining()))
        except (ApiError, OSError) as error:
            log.warning("%s; trying again", error)

    def _rebuild_checkpoint(self) -> None:
        lost = {path.stem for path in self._checkpoint.set_aside}
        for claim in self._claims_on_node():
            try:
                if claim.meta.uid in lost and claim.reserved_for:
                    self._preparer.adopt(claim)
            except AliquotError as error:
                log.error("can't rebuild claim %s: %s", claim.meta, error)
        self._preparer.restore()
        self._must_rebuild = False

    def _draining(self) -> set[str]:
        """After a change of allocator, the GPUs on which the old one still has claims."""
        record, allocator = self._checkpoint.node, self._settings.allocator
        held = {
            result.device
            for claim in (self._claims_on_node() if record.allocator not in ("", allocator) else ())
            if claim.allocation and claim.allocation.by_controller != (allocator == "controller")
            for result in claim.allocation.results
            if not result.admin
        }
        if not held:
            self._checkpoint.save_node(record.model_copy(update={"allocator": allocator}))
        return held

    def _claims_on_node(self) -> list[Claim]:
        claims = (Claim.parse(raw) for page in self._api.list(CLAIMS.path()) for raw in page["items"] or ())
        return [one for one in claims if one.allocation and one.allocation.node == self._settings.node]
