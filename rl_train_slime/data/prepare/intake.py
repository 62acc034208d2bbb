"""Takes problems one at a time into the draw, and accounts for every row that is left out."""

import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

from rl_train_slime.data import fingerprints, prompts
from rl_train_slime.data.fingerprints import fingerprint
from rl_train_slime.data.prepare.draw import Draw, Entry
from rl_train_slime.data.prepare.finishing import Unusable, finished_row
from rl_train_slime.data.reading import BadRow, json_line
from rl_train_slime.data.rows import text_of
from rl_train_slime.data.sources.source import Problem
from rl_train_slime.data.spool import Spool
from rl_train_slime.rewards.catalogue import TEST_REWARDS

REPEATED = "it repeats another row's prompt and label"
LEAK = "it is a twin of a row that the source holds out"


class Intake:
    def __init__(self, draw: Draw, spool: Spool, seed: int, reward: str | None) -> None:
        self._draw, self._spool, self._seed = draw, spool, seed
        self._is_code, self._request = reward in TEST_REWARDS, prompts.TAGGED_ANSWERS.get(reward or "", prompts.ANSWER)
        self._copies: dict[int, Entry] = {}
        self.reasons: Counter[str] = Counter()
        """Without what is particular to each row."""
        self._dropped = array("Q")  # Positions in the spool, since millions of rows may be dropped.
        self.rows_read = 0

    def take(self, problem: Problem, place: str) -> None:
        self.rows_read += 1
        try:
            self._enter(problem)
        except Unusable as reason:
            self._drop(problem.id, place, str(reason))

    def skip(self, row: BadRow) -> None:
        self.rows_read += 1
        self._drop(None, row.place, f"bad row: {row.cause}")

    def drop_leaks(self, leaks: Sequence[Entry]) -> None:
        for position in sorted(entry.position for entry in leaks):
            self._drop(self._id_at(position), None, LEAK)

    def lines_of(self, entries: Sequence[Entry]) -> Iterator[str]:
        """In the order in which they were read."""
        return map(self._spool.line_at, sorted(entry.position for entry in entries))

    def dropped(self) -> Iterator[str]:
        """A line of JSON for each."""
        return map(self._spool.line_at, self._dropped)

    def _enter(self, problem: Problem) -> None:
        if problem.unusable:
            raise Unusable(problem.unusable)
        statement = fingerprints.of_statement(problem.statement)
        family = fingerprint("family", problem.family) if problem.family else None
        rank = fingerprint(self._seed, family or statement)
        if not self._draw.has_room_for(rank, problem.side):
            return  # Parsing its tests would take most of the time, and nothing would come of it.
        # A held-out row that repeats a training row must stay, for the training row to be known as its twin.
        sided = fingerprint(text_of(problem.statement), problem.label, problem.side)
        content = fingerprint(sided, problem.id)
        by_label = fingerprints.of_tests(problem.label) or fingerprints.of_puzzle(problem.label)
        marks = tuple(filter(None, (family, statement, by_label)))
        # The better-ranked copy stays. Were it the first, the split would depend on the order of the rows.
        copy = self._copies.get(sided)
        if copy and (rank, content) <= (copy.rank, copy.content):
            self._draw.link(marks)
            raise Unusable(REPEATED)
        position = self._spool.add(json_line(finished_row(problem, is_code=self._is_code, request=self._request)))
        self._copies[sided] = Entry(rank, content, position, marks)
        self._draw.add(self._copies[sided], problem.side, instead_of=copy)
        if copy:
            self._draw.link(copy.marks)
            self._drop(self._id_at(copy.position), None, REPEATED)

    def _id_at(self, position: int) -> str:
        return str(json.loads(self._spool.line_at(position))["metadata"]["id"])

    def _drop(self, identifier: str | None, place: str | None, reason: str) -> None:
        self.reasons[reason.partition(": ")[0]] += 1
        self._dropped.append(self._spool.add(json_line({"id": identifier, "place": place, "reason": reason})))
