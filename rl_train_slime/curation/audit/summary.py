"""Counts an audit's findings, and keeps a few examples of each fault."""

from collections import Counter, defaultdict

from rl_train_slime.curation.audit.faults import MEANINGS, WRONG_REWARD, Fault, Findings, is_sound
from rl_train_slime.errors import printable

_EXAMPLES = 3
_CHARACTERS = 200


class Summary:
    def __init__(self) -> None:
        self.rows = self.sound = self.wrongly_rewarded = 0
        self.counts: Counter[Fault] = Counter()
        self._examples: dict[Fault, list[str]] = defaultdict(list)

    def add(self, name: str, findings: Findings) -> None:
        self.rows += 1
        self.sound += is_sound(findings)
        self.wrongly_rewarded += not WRONG_REWARD.isdisjoint(findings)
        for fault, evidence in findings.items():
            self.counts[fault] += 1
            if len(self._examples[fault]) < _EXAMPLES:
                self._examples[fault].append(printable(f"{name[:_CHARACTERS]}: {evidence[:_CHARACTERS]}"))

    def describe_faults(self, examples: int = _EXAMPLES) -> list[str]:
        lines = []
        for fault, count in self.counts.most_common():
            lines.append(f"{count:>8,}  {fault}: {MEANINGS[fault]}")
            lines += [f"{'':12}{example}" for example in self._examples[fault][:examples]]
        return lines
