"""The commonest causes of `error`, in bounded memory and fit to print."""

from collections import Counter

from rl_train_slime.errors import printable

_KEPT = 1000
_SHOWN = 3
_CHARACTERS = 300


class Causes:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, cause: str) -> None:
        self._counts[cause[:_CHARACTERS]] += 1
        if len(self._counts) > 2 * _KEPT:
            self._counts = Counter(dict(self._counts.most_common(_KEPT)))

    def describe(self) -> list[str]:
        return [f"{count:>8,}  {printable(cause)}" for cause, count in self._counts.most_common(_SHOWN)]
