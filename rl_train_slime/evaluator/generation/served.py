"""A model behind an OpenAI-compatible server."""

import queue
import threading
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from rl_train_slime.errors import UserError, some_of
from rl_train_slime.evaluator.generation.chat_client import ChatClient, Refused, Unavailable
from rl_train_slime.evaluator.generation.contract import NoReply, Reply, Request, Sampling

DEFAULT_CONCURRENCY = 32
_OUTAGE_PROMPTS = 4  # One prompt may crash a server's worker every time, but not several.


class ServedModel:
    def __init__(self, url: str, name: str | None, sampling: Sampling, concurrency: int | None) -> None:
        self._client = ChatClient(url)
        self._name = _chosen(name, self._client.models(), self._client.url)
        self._sampling, self._concurrency = sampling, concurrency or DEFAULT_CONCURRENCY
        self.identity: dict[str, Any] = {"url": self._client.url, "model": self._name}

    def answer(self, requests: Sequence[Request]) -> Generator[tuple[int, Reply | NoReply], None, None]:
        waiting = deque(enumerate(requests))
        outcomes: queue.SimpleQueue[tuple[int, Reply | Exception]] = queue.SimpleQueue()
        # Daemons, since an executor would hold up Ctrl-C until every reply had come.
        for _ in range(min(self._concurrency, len(requests))):
            threading.Thread(target=self._work, args=(waiting, outcomes), daemon=True).start()
        failing: set[str] = set()
        try:
            for _ in requests:
                position, outcome = outcomes.get()
                if isinstance(outcome, Reply):
                    failing.clear()
                elif isinstance(outcome, Unavailable):
                    failing.add(str(requests[position].messages))
                elif not isinstance(outcome, Refused):
                    raise outcome
                yield position, outcome if isinstance(outcome, Reply) else NoReply(str(outcome))
                if len(failing) == _OUTAGE_PROMPTS:
                    return
        finally:
            waiting.clear()
            self._client.close()

    def _work(
        self, waiting: deque[tuple[int, Request]], outcomes: queue.SimpleQueue[tuple[int, Reply | Exception]]
    ) -> None:
        while True:
            try:
                position, request = waiting.popleft()
            except IndexError:
                return
            try:
                outcomes.put((position, self._client.complete(self._name, request, self._sampling)))
            except Exception as error:  # The reader decides what it means.
                outcomes.put((position, error))


def _chosen(name: str | None, listed: list[str], url: str) -> str:
    """Some servers answer to any name, so a wrong one would be reported as the model's."""
    if name and listed and name not in listed:
        raise UserError(f"{url} does not serve '{name}'. Give --served-model one of: {some_of(listed)}.")
    if not name and len(listed) > 1:
        raise UserError(f"{url} serves several models. Give --served-model one of: {some_of(listed)}.")
    return name or next(iter(listed), "default")
