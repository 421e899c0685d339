"""What all objects have in common."""

from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from functools import lru_cache
from typing import Any

from kubernetes.utils.quantity import parse_quantity

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Meta:
    uid: str
    namespace: str
    name: str
    version: str = ""
    created: str = ""  # RFC 3339 in UTC, so it sorts as text
    deleting: bool = False

    @classmethod
    def parse(cls, raw: Json) -> "Meta":
        meta = raw["metadata"]
        return cls(
            uid=meta["uid"],
            namespace=meta.get("namespace", ""),
            name=meta["name"],
            version=meta.get("resourceVersion", ""),
            created=meta.get("creationTimestamp", ""),
            deleting="deletionTimestamp" in meta,
        )

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


def has_condition(raw: Json, name: str = "Ready") -> bool:
    return any(
        one["type"] == name and one["status"] == "True" for one in raw.get("status", {}).get("conditions", ())
    )


@lru_cache(maxsize=4096)
def quantity(text: str | int) -> Fraction:
    """A quantity in Kubernetes' own strict notation. Raises ValueError."""
    return Fraction(parse_quantity(text))  # type: ignore[no-untyped-call]


def seconds_of(time: str) -> float:
    """Since the epoch. 0 for what is no RFC 3339 time."""
    try:
        return datetime.fromisoformat(time).timestamp()
    except ValueError:
        return 0.0


def timestamp(seconds: float | None = None, *, micro: bool = False) -> str:
    time = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return time.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ")
