"""Which page is in which slot of host memory."""

from collections.abc import Callable, Container, Iterable

from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.eviction import EvictionQueue, Retention
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.ledger import Ledger
from kvrelay_kv_transfer.interfaces import Slot


class HostIndex:
    """An index of the CPU tier's slots of one size. A slot that a copy has pinned is not reused."""

    def __init__(
        self, usable_slots: Callable[[], range], wanted: Container[PageKey], ledger: Ledger | None = None
    ) -> None:
        """It starts with what the ledger lists. A slot's checksum is compared whenever it is read."""
        self._wanted = wanted
        self._usable_slots = usable_slots
        self._num_ever_used = 0
        self._free: list[Slot] = []
        self._slot_of: dict[PageKey, Slot] = {}
        self._key_of: dict[Slot, PageKey] = {}
        self._filling: set[Slot] = set()
        self._pins: dict[Slot, int] = {}
        self._idle = EvictionQueue[Slot]()
        self.kv_events = KVEventQueue(lambda: filter(self.holds, self._slot_of))
        self._ledger = ledger
        if ledger is not None:
            self._adopt(ledger)

    @property
    def num_slots(self) -> int:
        return len(self._usable_slots())

    @property
    def num_pages(self) -> int:
        return len(self._slot_of)

    @property
    def num_pinned(self) -> int:
        return len(self._pins)

    def holds(self, key: PageKey) -> bool:
        return key in self._slot_of and self._slot_of[key] not in self._filling

    def pin(self, key: PageKey) -> Slot | None:
        """Pin the slot that has this page, if there is one."""
        if not self.holds(key):
            return None
        slot = self._slot_of[key]
        self._idle.discard(slot)
        self._pins[slot] = self._pins.get(slot, 0) + 1
        return slot

    def unpin(self, slot: Slot) -> None:
        if pins := self._pins.pop(slot) - 1:
            self._pins[slot] = pins
        elif slot in self._key_of:
            self._idle.add(slot, is_wanted=self._key_of[slot] in self._wanted)
            if self._ledger:
                self._ledger.mark_idle(slot)
        else:
            self._free.append(slot)

    def set_retention(self, keys: Iterable[PageKey], retention: Retention) -> None:
        self._idle.set_retention(
            [slot for slot in map(self._slot_of.get, keys) if slot is not None], retention
        )

    def begin_filling(self, key: PageKey) -> Slot | None:
        """A pinned slot for the page, unless it has one already or none can make way for it."""
        if key in self._slot_of or (slot := self._allocate(key)) is None:
            return None
        self._slot_of[key], self._key_of[slot], self._pins[slot] = slot, key, 1
        self._filling.add(slot)
        return slot

    def end_filling(self, slot: Slot) -> None:
        self._filling.remove(slot)
        if slot in self._key_of:
            self.kv_events.note(self._key_of[slot], held=True)
            if self._ledger:
                self._ledger.record(slot, self._key_of[slot])

    def discard(self, slot: Slot) -> None:
        """Drop a slot's key. A copy that has it pinned can still use it."""
        if (key := self._key_of.pop(slot, None)) is not None:
            del self._slot_of[key]
            self.kv_events.note(key, held=False)
            if self._ledger:
                self._ledger.erase(slot)
            if self._idle.discard(slot):
                self._free.append(slot)

    def forget(self, keys: Iterable[PageKey] | None) -> None:
        for key in list(self._slot_of) if keys is None else keys:
            if key in self._slot_of:
                self.discard(self._slot_of[key])

    def _adopt(self, ledger: Ledger) -> None:
        usable = self._usable_slots()
        for slot, key in ledger.read(usable):
            if key in self._slot_of:
                ledger.erase(slot)
            else:
                self._slot_of[key], self._key_of[slot] = slot, key
                self._idle.add(slot, is_wanted=False)
                ledger.mark_idle(slot)
        self._num_ever_used = max(self._key_of, default=usable.start - 1) + 1 - usable.start
        self._free = [slot for slot in usable[: self._num_ever_used] if slot not in self._key_of]

    def _allocate(self, key: PageKey) -> Slot | None:
        if not self._free:
            usable = self._usable_slots()
            if self._num_ever_used < len(usable):
                self._num_ever_used += 1
                return usable[self._num_ever_used - 1]
            if not (self._idle if key in self._wanted else self._idle.num_unwanted):
                return None
            self.discard(next(iter(self._idle)))
        return self._free.pop()
