"""Does it fit? The controller asks before it allocates, and the plugin again before it prepares."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from dra_api.amounts import ALL_CORES


class Amounts(Protocol):
    @property
    def memory_mib(self) -> int: ...
    @property
    def cores(self) -> int: ...
    @property
    def whole(self) -> bool: ...


class Need(NamedTuple):
    memory_mib: int
    cores: int
    whole: bool = False


class Room(NamedTuple):
    """What is left of one GPU. Negative if it is overcommitted."""

    memory_mib: int
    cores: int = ALL_CORES
    tenants: int = 0
    held_whole: bool = False

    def minus(self, taken: Amounts) -> "Room":
        if taken.whole:
            return Room(min(0, self.memory_mib), min(0, self.cores), self.tenants + 1, True)
        memory_mib, cores = self.memory_mib - taken.memory_mib, self.cores - taken.cores
        return Room(memory_mib, cores, self.tenants + 1, self.held_whole)


@dataclass(frozen=True, slots=True)
class Shortfall:
    lacks: Literal["memory", "cores", "held-whole", "not-empty"]
    need: Need
    room: Room

    def __str__(self) -> str:
        need, room = self.need, self.room
        if self.lacks == "held-whole":
            return "is held whole by another claim"
        if self.lacks == "not-empty":
            return f"is shared by {room.tenants} {'claim' if room.tenants == 1 else 'claims'}"
        if self.lacks == "cores":
            free = max(0, room.cores)
            return f"has {free} cores free, {need.cores - free} too few"
        free = max(0, room.memory_mib)
        return f"has {free}Mi free, {need.memory_mib - free}Mi too little"


def fits(need: Amounts, room: Room) -> bool:
    if room.held_whole or (need.whole and room.tenants):
        return False
    return need.memory_mib <= room.memory_mib and (not need.cores or need.cores <= room.cores)


def shortfall(amounts: Amounts, room: Room) -> Shortfall | None:
    if fits(amounts, room):
        return None
    need = Need(amounts.memory_mib, amounts.cores, amounts.whole)
    if room.held_whole:
        return Shortfall("held-whole", need, room)
    if need.whole and room.tenants:
        return Shortfall("not-empty", need, room)
    return Shortfall("memory" if need.memory_mib > room.memory_mib else "cores", need, room)
