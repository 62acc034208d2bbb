"""What `score` prints at the end. Its size does not grow with the file's."""

import time
from collections import Counter

from rl_train_slime.rewards import Status, Verdict

ONE_PROCESS = "in one process"
_CAUSES_KEPT = 1000
_CAUSES_SHOWN = 3
_CAUSE_CHARACTERS = 300


class Summary:
    def __init__(self) -> None:
        self._statuses: Counter[Status] = Counter()
        self._causes: Counter[str] = Counter()
        self._reward_sum = 0.0
        self._in_one_process = 0
        self._started = self._ended = time.monotonic()

    @property
    def errors(self) -> int:
        return self._statuses[Status.ERROR]

    def add(self, verdict: Verdict) -> None:
        self._statuses[verdict.status] += 1
        self._reward_sum += verdict.reward or 0
        self._in_one_process += ONE_PROCESS in verdict.detail
        self._ended = time.monotonic()
        if verdict.status == Status.ERROR:
            self._causes[verdict.detail[:_CAUSE_CHARACTERS]] += 1
            if len(self._causes) > 2 * _CAUSES_KEPT:
                self._causes = Counter(dict(self._causes.most_common(_CAUSES_KEPT)))

    def describe(self) -> str:
        rows, seconds = self._statuses.total(), self._ended - self._started
        rewarded = rows - self.errors
        mean = f"{self._reward_sum / rewarded:.4f}" if rewarded else "none"
        lines = [
            f"{'rows':<14}{rows:>10,}  in {seconds:,.1f} s, {rows / seconds:,.1f} a second",
            f"{'mean reward':<14}{mean:>10}",
            *(f"{status:<14}{self._statuses[status]:>10,}  {self._statuses[status] / rows:6.1%}" for status in Status),
            f"{ONE_PROCESS:<14}{self._in_one_process:>10,}  (their tests had to share a process with the answer)",
        ]
        if self.errors:
            lines.append("Rows in error have a null reward, and are left out of the mean. The commonest causes:")
            lines += (f"{count:>8,}  {printable(cause)}" for cause, count in self._causes.most_common(_CAUSES_SHOWN))
        return "\n".join(lines)


def printable(text: str) -> str:
    """A cause can quote a model, whose escape codes must not reach the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
