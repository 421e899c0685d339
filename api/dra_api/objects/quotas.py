"""ResourceQuotas, as far as they concern our two keys."""

import math
from dataclasses import dataclass

from dra_api.amounts import MIB
from dra_api.names import QUOTA_CORES, QUOTA_MEMORY
from dra_api.objects.meta import Json, Meta, quantity

_UNITS = {QUOTA_MEMORY: MIB, QUOTA_CORES: 1}


@dataclass(frozen=True, slots=True)
class Quota:
    """Memory is in MiB."""

    meta: Meta
    hard: dict[str, int]
    used: dict[str, int]  # as last written

    @classmethod
    def parse(cls, raw: Json) -> "Quota":
        hard, used = raw.get("spec", {}).get("hard", {}), raw.get("status", {}).get("used", {})
        return cls(Meta.parse(raw), _amounts(hard), _amounts(used))


def written(key: str, amount: int) -> str:
    return f"{amount}Mi" if key == QUOTA_MEMORY else str(amount)


def _amounts(raw: Json) -> dict[str, int]:
    return {key: math.floor(quantity(raw[key]) / unit) for key, unit in _UNITS.items() if key in raw}
