"""The rows that `score` reads and writes."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rl_train_slime.data.reading import Record, json_line, parse_table
from rl_train_slime.data.reading.records import spelt_out_prompt
from rl_train_slime.rewards import Answer, Verdict
from rl_train_slime.rewards.mix import is_mix
from rl_train_slime.scoring.answers import is_null, make_answer, needs_label

COLUMNS = ("prompt", "response", "label")
ADDED = ("reward", "status", "tests_passed", "tests_total", "detail")
ADDED_BY_MIX = ("reward_parts",)
ADDED_BY_AGAINST = ("against_reward", "against_status")
_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[\s{,]*")
_COLON = re.compile(r"\s*:\s*")
_OTHER_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class Row:
    answer: Answer
    line: str
    """Kept as text, because parsing it and writing it again would round numbers and turn 1e999 into Infinity."""
    added: tuple[str, ...]
    """The names of the columns that it gets."""
    replaced: frozenset[str]
    """Its own columns that have one of those names."""

    def scored(self, verdict: Verdict, tested: Verdict | None = None) -> str:
        kept = self.line.strip()[1:-1]
        if self.replaced:
            kept = ", ".join(text for name, text in _columns(self.line) if name not in self.replaced)
        # JSON allows these within a string, but str.splitlines would cut the row there.
        kept = _OTHER_LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", kept)
        values = vars(verdict) | {"reward_parts": dict(verdict.parts) or None}
        if tested:
            values |= {"against_reward": tested.reward, "against_status": tested.status}
        added = json.dumps({name: values[name] for name in self.added})
        return f"{{{kept}, {added[1:]}\n"


def read_rows(path: Path, reward: str, against: str | None = None, outputs: Sequence[Path] = ()) -> Iterator[Row]:
    added = (*ADDED, *(ADDED_BY_MIX if is_mix(reward) else ()), *(ADDED_BY_AGAINST if against else ()))
    parse = partial(_row, labelled=bool(against) or needs_label(reward), added=added)
    return parse_table(path, COLUMNS, parse, outputs=outputs)


def _row(record: Record, labelled: bool, added: tuple[str, ...]) -> Row:
    # A chat template stays in the prompt, since rewards learn from it whether a thought or a fence is open.
    prompt = spelt_out_prompt(record.exact("prompt"), "prompt")
    response = record.with_messages(record.exact("response"), "response")
    label = record.exact("label") if labelled or record.has("label") else None
    if labelled and label is None:
        raise ValueError("'label' is null")
    record.check_number(label, "label")
    if is_null(response):  # Usually a request that failed, which says nothing about the model.
        raise ValueError("'response' is null; write \"\" to have it graded as an empty response")
    # An earlier mix's parts would not add up to the new reward.
    replaced = frozenset(record.values.keys() & {*added, *ADDED_BY_MIX})
    return Row(make_answer(prompt, response, label), record.line or json_line(record.values), added, replaced)


def _columns(line: str) -> Iterator[tuple[str, str]]:
    """The name of each column in a valid row, and its text from the name to the end of the value."""
    end = 0
    while line[start := _past(_PUNCTUATION, line, end)] != "}":
        name, end = _DECODER.raw_decode(line, start)
        _, end = _DECODER.raw_decode(line, _past(_COLON, line, end))
        yield name, line[start:end]


def _past(pattern: re.Pattern[str], line: str, position: int) -> int:
    match = pattern.match(line, position)
    return match.end() if match else position
