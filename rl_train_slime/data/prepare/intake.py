"""Takes problems one at a time into the draw, and accounts for every row that is left out."""

import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from rl_train_slime.data import fingerprints
from rl_train_slime.data.fingerprints import fingerprint
from rl_train_slime.data.prepare.draw import Draw, Entry
from rl_train_slime.data.prepare.finishing import Unusable, finished_row
from rl_train_slime.data.reading import BadRow, json_line
from rl_train_slime.data.rows import text_of
from rl_train_slime.data.sources.source import Problem
from rl_train_slime.data.spool import Spool

REPEATED = "it repeats an earlier row's prompt and label"
LEAK = "it is a twin of a row that the source holds out"


class Intake:
    def __init__(self, draw: Draw, spool: Spool, seed: int, *, is_code: bool) -> None:
        self._draw, self._spool, self._seed, self._is_code = draw, spool, seed, is_code
        self._contents: set[int] = set()
        self.rows_read = 0
        self.dropped: list[dict[str, str | None]] = []

    def take(self, problem: Problem, place: str) -> None:
        self.rows_read += 1
        statement = fingerprints.of_statement(problem.statement)
        family = fingerprint("family", problem.family) if problem.family else None
        rank = fingerprint(self._seed, family or statement)
        if not self._draw.has_room_for(rank, problem.side):
            return  # Parsing its tests would take most of the time, and nothing would come of it.
        content = fingerprint(text_of(problem.statement), problem.label)
        # A held-out row that repeats a training row must stay, for the training row to be known as its twin.
        sided = fingerprint(content, problem.side)
        try:
            if reason := problem.unusable or (REPEATED if sided in self._contents else ""):
                raise Unusable(reason)
            row = finished_row(problem, is_code=self._is_code)
        except Unusable as reason:
            self._drop(problem.id, place, str(reason))
            return
        self._contents.add(sided)
        marks = tuple(filter(None, (family, statement, fingerprints.of_tests(problem.label))))
        self._draw.add(Entry(rank, content, self._spool.add(json_line(row)), marks), problem.side)

    def skip(self, row: BadRow) -> None:
        self.rows_read += 1
        self._drop(None, row.place, f"bad row: {row.cause}")

    def drop_leaks(self, leaks: Sequence[Entry]) -> None:
        for line in self.lines_of(leaks):
            self._drop(json.loads(line)["metadata"]["id"], None, LEAK)

    def lines_of(self, entries: Sequence[Entry]) -> Iterator[str]:
        """In the order in which they were read."""
        return map(self._spool.line_at, sorted(entry.position for entry in entries))

    def reasons(self) -> Counter[str]:
        """Without what is particular to each row."""
        return Counter(str(row["reason"]).partition(": ")[0] for row in self.dropped)

    def _drop(self, identifier: str | None, place: str | None, reason: str) -> None:
        self.dropped.append({"id": identifier, "place": place, "reason": sys.intern(reason)})
