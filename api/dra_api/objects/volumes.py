"""Persistent volumes and their claims, as far as they tie a pod to some nodes."""

from dataclasses import dataclass

from dra_api.objects.meta import Json, Meta
from dra_api.objects.node_selector import NodeSelector


@dataclass(frozen=True, slots=True)
class Volume:
    meta: Meta
    nodes: NodeSelector | None

    @classmethod
    def parse(cls, raw: Json) -> "Volume":
        return cls(Meta.parse(raw), NodeSelector.parse(raw["spec"].get("nodeAffinity", {}).get("required")))


@dataclass(frozen=True, slots=True)
class VolumeClaim:
    meta: Meta
    volume: str  # empty until it is bound

    @classmethod
    def parse(cls, raw: Json) -> "VolumeClaim":
        return cls(Meta.parse(raw), raw["spec"].get("volumeName", ""))
