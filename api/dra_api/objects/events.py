"""Events, and the annotations in which ours carry what `why` and `trace` need.

Like the other stored formats, the annotations only gain fields.
"""

import json
from dataclasses import dataclass, field

from dra_api.objects.meta import Json, Meta, seconds_of

# To the microsecond; an event's own times are whole seconds.
FIRST_TIME, LAST_TIME = "aliquot.dev/first-time", "aliquot.dev/last-time"
FACTS, FACTS_VERSION = "aliquot.dev/facts", 1


@dataclass(frozen=True, slots=True)
class Event:
    kind: str
    about: Meta
    reason: str
    message: str
    warning: bool
    source: str
    first: float  # seconds since the epoch
    last: float
    exact: bool  # whether the times have fractions
    facts: Json = field(default_factory=dict)

    @classmethod
    def parse(cls, raw: Json) -> "Event":
        about, notes = raw["involvedObject"], raw["metadata"].get("annotations", {})
        exact = notes.get(FIRST_TIME) or raw.get("eventTime")
        first = exact or raw.get("firstTimestamp") or raw["metadata"]["creationTimestamp"]
        again = (raw.get("series") or {}).get("lastObservedTime") or raw.get("lastTimestamp")
        return cls(
            kind=about.get("kind", ""),
            about=Meta(about.get("uid", ""), about.get("namespace", ""), about.get("name", "")),
            reason=raw.get("reason", ""),
            message=raw.get("message", ""),
            warning=raw.get("type") == "Warning",
            source=raw.get("source", {}).get("component") or raw.get("reportingComponent", ""),
            first=seconds_of(first),
            last=max(seconds_of(first), seconds_of(notes.get(LAST_TIME) or again or first)),
            exact=bool(exact),
            facts=_facts(notes.get(FACTS, "")),
        )


def _facts(text: str) -> Json:
    try:
        facts = json.loads(text)
    except ValueError:
        return {}
    return facts if isinstance(facts, dict) and facts.get("version") == FACTS_VERSION else {}
