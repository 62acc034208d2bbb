"""A seeded sample and split, made in one pass, which never parts the twins of one problem.

Each row's rank is a hash of the seed and its problem, so the result does not depend on the order of the rows.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rl_train_slime.data.sides import Side

DEFAULT_HELD_OUT_SHARE = 0.1


class Entry(NamedTuple):
    rank: int
    content: int
    """A fingerprint of its prompt, label and id, which orders twins."""
    position: int
    """In the spool."""
    marks: tuple[int, ...]
    """Rows that share any of these are twins."""


@dataclass(frozen=True)
class Size:
    rows: float | None
    """Infinity for all. None leaves it to the source's own split, or to the default share."""
    is_given: bool = False
    """By the user, who is then told if it cannot be met."""


@dataclass(frozen=True)
class Split:
    train: list[Entry]
    held_out: list[Entry]
    leaks: list[Entry]
    """Rows that the source's own split trains on, though they are twins of held-out ones."""
    is_the_sources_own: bool


class _Pool:
    """The best-ranked rows so far."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._heap: list[Entry] = []  # The worst is on top. One that was withdrawn stays until it gets there.
        self._withdrawn: set[int] = set()

    def __len__(self) -> int:
        return len(self._heap) - len(self._withdrawn)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entry in self._heap if entry.position not in self._withdrawn)

    def has_room_for(self, rank: int) -> bool:
        return len(self) < self._room or (bool(self._heap) and rank >= self._heap[0].rank)

    def add(self, entry: Entry, instead_of: Entry | None) -> None:
        if instead_of and instead_of >= self._heap[0]:  # Or else it has been pushed out already.
            self._withdrawn.add(instead_of.position)
        heapq.heappush(self._heap, entry)
        while len(self) > self._room or self._heap[0].position in self._withdrawn:
            self._withdrawn.discard(heapq.heappop(self._heap).position)


class Draw:
    def __init__(self, train: Size, held_out: Size) -> None:
        self._train, self._held_out = train, held_out
        self._room = sum(math.inf if size.rows is None else size.rows for size in (train, held_out))
        # Whether the sides count is known only at the end.
        self._pools: dict[Side | None, _Pool] = defaultdict(lambda: _Pool(self._room))
        self._links: list[tuple[int, ...]] = []

    def has_room_for(self, rank: int, side: Side | None) -> bool:
        return self._pools[side].has_room_for(rank)

    def add(self, entry: Entry, side: Side | None, instead_of: Entry | None = None) -> None:
        self._pools[side].add(entry, instead_of)

    def link(self, marks: tuple[int, ...]) -> None:
        """The marks of a row that is left out as a copy. Its twins are twins of the copy that stays."""
        self._links.append(marks)

    @property
    def has_both_sides(self) -> bool:
        return bool(self._pools["train"] and self._pools["eval"])

    @property
    def is_all_held_out(self) -> bool:
        """By the source itself."""
        return not (self._pools["train"] or self._pools[None])

    def split(self) -> Split:
        everything = sorted((entry for pool in self._pools.values() for entry in pool), reverse=True)
        groups = _twins_among(everything, self._links)
        if self.has_both_sides and self._held_out.rows != 0:
            return self._own_split(groups)
        wanted = self._held_out_rows(len(everything))
        if wanted and len(groups) > 1 and not self._held_out.is_given:
            wanted = max(wanted, min(map(len, groups)))  # A default must not leave nothing to evaluate on.
        held_out: list[Entry] = []
        rest: list[Entry] = []
        for group in groups:
            if len(held_out) + len(group) <= wanted:
                held_out += group
            else:
                rest += group
        return Split(_first(rest, self._train), held_out, [], is_the_sources_own=False)

    def _held_out_rows(self, available: int) -> float:
        rows = self._held_out.rows
        if rows is not None and (self._held_out.is_given or rows == math.inf or available >= self._room):
            return rows
        return min(math.inf if rows is None else rows, max(round(available * DEFAULT_HELD_OUT_SHARE), available > 1))

    def _own_split(self, groups: Iterable[list[Entry]]) -> Split:
        theirs = {entry.position for entry in self._pools["eval"]}
        train: list[Entry] = []
        held_out: list[Entry] = []
        leaks: list[Entry] = []
        for group in groups:
            held = [entry for entry in group if entry.position in theirs]
            held_out += held
            (leaks if held else train).extend(entry for entry in group if entry.position not in theirs)
        return Split(_first(train, self._train), _first(held_out, self._held_out), leaks, is_the_sources_own=True)


def _first(entries: list[Entry], size: Size) -> list[Entry]:
    return entries if size.rows is None or size.rows >= len(entries) else entries[: int(size.rows)]


def _twins_among(entries: Sequence[Entry], links: Iterable[tuple[int, ...]]) -> list[list[Entry]]:
    """In the order of each group's first entry. A twin's twin is a twin too."""
    leaders = list(range(len(entries)))

    def leader_of(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    def unite(one: int, other: int) -> None:
        earlier, later = sorted((leader_of(one), leader_of(other)))
        leaders[later] = earlier

    first_with: dict[int, int] = {}
    for index, entry in enumerate(entries):
        for mark in entry.marks:
            unite(first_with.setdefault(mark, index), index)
    for marks in links:
        for one, other in itertools.pairwise(first_with[mark] for mark in marks if mark in first_with):
            unite(one, other)
    del first_with
    groups: dict[int, list[Entry]] = defaultdict(list)
    for index, entry in enumerate(entries):
        groups[leader_of(index)].append(entry)
    return list(groups.values())
