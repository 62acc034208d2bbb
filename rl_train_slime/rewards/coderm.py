"""The `coderm` reward: a reward model's score, fetched from its servers."""

import itertools
import math
import os
import threading

import httpx

from rl_train_slime.errors import UserError
from rl_train_slime.rewards.contract import Answer, GraderFault, Verdict
from rl_train_slime.rewards.extraction import final_text

_DEFAULT_URL = "http://localhost:8100"
_BOUND = 4.0
_TIMEOUT = httpx.Timeout(60, connect=5)


class CodeRM:
    def __init__(self) -> None:
        listed = [url.strip().rstrip("/") for url in os.environ.get("CODERM_URL", "").split(",")]
        self._urls = [url for url in listed if url] or [_DEFAULT_URL]
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._client: httpx.Client | None = None

    def score(self, answer: Answer) -> Verdict:
        """Servers take turns, and one that fails passes the answer on to the next."""
        first = next(self._turns) % len(self._urls)
        faults = []
        for url in self._urls[first:] + self._urls[:first]:
            try:
                return Verdict.of_score(max(-_BOUND, min(_BOUND, self._predict(url, answer))))
            except GraderFault as fault:
                faults.append(str(fault))
        raise GraderFault("; ".join(faults))

    def lowest(self, answer: Answer) -> float:
        return -_BOUND

    def check_ready(self) -> None:
        try:
            self.score(Answer("Write a function that returns 1.", "def one():\n    return 1", ""))
        except GraderFault as fault:
            raise UserError(
                f"No reward model server answers: {fault}. Start one and name it in CODERM_URL, "
                "with its token in RL_TRAIN_TOKEN if it has one."
            ) from fault

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _predict(self, url: str, answer: Answer) -> float:
        request = {"question": answer.prompt, "response": final_text(answer.response)}
        try:
            reply = self._connect().post(f"{url}/predict", json=request)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            # The error's own text can quote a header, and so the token.
            raise GraderFault(f"{url} gave no reply ({type(error).__name__})") from error
        if not reply.is_success:
            raise GraderFault(f"{url} replied with HTTP status {reply.status_code}")
        try:
            score = reply.json()["rewards"]
            if not isinstance(score, bool) and math.isfinite(score):
                return float(score)
        except (ValueError, LookupError, TypeError, OverflowError):
            pass
        raise GraderFault(f"{url} replied without a finite score: {reply.text[:100]!r}")

    def _connect(self) -> httpx.Client:
        """Made by the first worker, because loading certificates would stall an event loop."""
        with self._lock:
            if self._client is None:
                token = os.environ.get("RL_TRAIN_TOKEN", "").strip()
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                # A proxy that is set for downloads must not receive the token.
                self._client = httpx.Client(headers=headers, timeout=_TIMEOUT, trust_env=False)
            return self._client
