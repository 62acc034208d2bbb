"""A client for an OpenAI-compatible server. It knows nothing of benchmarks, and threads may share it."""

import json
import os
import random
import threading
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

import httpx

from rl_train_slime.errors import UserError
from rl_train_slime.evaluator.generation.contract import Reply, Request, Sampling
from rl_train_slime.progress import say
from rl_train_slime.rewards.addresses import bearer_token, url_flaw
from rl_train_slime.rewards.extraction import END_OF_THINKING

KEY_VARIABLE = "OPENAI_API_KEY"
RETRY_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
MAX_REPLY_BYTES = 16 << 20
_LONGEST_RETRY_AFTER = 60
_CONNECT_SECONDS = 10
_LISTING_SECONDS = 30
_QUEUE_SECONDS, _SECONDS_A_TOKEN = 600, 0.25
_UNFINISHED = ("abort", "error", "content_filter")


class Refused(Exception):
    """The server will not answer this request, though it may answer others."""


class Unavailable(Exception):
    """Another try may work."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def base_url(given: str) -> str:
    # Not quoted, since either may hold a key.
    if any(sign in given for sign in "@?#"):
        raise UserError(f"--url has an '@', a '?' or a '#'. Give only the address, and any key in {KEY_VARIABLE}.")
    if flaw := url_flaw(given):
        raise UserError(f"--url {given!r} {flaw}. Write it as http://HOST:PORT/v1.")
    url = given.rstrip("/").removesuffix("/chat/completions")
    return url if urlsplit(url).path else f"{url}/v1"


class ChatClient:
    def __init__(self, url: str, environment: Mapping[str, str] = os.environ) -> None:
        self.url = base_url(url)
        self._key = bearer_token(environment, KEY_VARIABLE)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        self._http = httpx.Client(headers=headers, limits=limits, trust_env=False)
        self._closed, self._first_retry = threading.Event(), threading.Lock()

    def models(self) -> list[str]:
        """Empty if the server does not list them. It is asked once, so that a wrong URL is reported at once."""
        try:
            status, body, _ = self._exchange("GET", "models", None, _LISTING_SECONDS)
            if status >= 500 and status != 501:
                raise Unavailable(self._described(status, body))
        except Unavailable as error:
            raise UserError(f"{self.url} does not answer ({error}). Start the server, or check --url.") from None
        match _json(body):
            case {"data": list(entries)} if status == 200:
                return [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]
        return []

    def complete(self, model: str, request: Request, sampling: Sampling) -> Reply:
        """Raises Refused, Unavailable after the last retry, or UserError if no request could ever work."""
        body = json.dumps({"model": model, **asdict(request), **asdict(sampling)})
        seconds = _QUEUE_SECONDS + _SECONDS_A_TOKEN * sampling.max_tokens
        for pause in RETRY_PAUSES:
            try:
                return self._try(body, seconds)
            except Unavailable as error:
                if not self._closed.is_set() and self._first_retry.acquire(blocking=False):
                    say(f"A request to {self.url} failed ({error}). Such requests are tried again.")
                if self._closed.wait(max(error.retry_after, pause * random.uniform(0.75, 1.25))):
                    raise
        return self._try(body, seconds)

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def _try(self, request: str, seconds: float) -> Reply:
        status, body, headers = self._exchange("POST", "chat/completions", request, seconds)
        if status == 200:
            return _reply_in(_json(body))
        cause = self._described(status, body)
        if status in (408, 429) or status >= 500:
            wait = headers.get("Retry-After", "")
            raise Unavailable(cause, min(float(wait), _LONGEST_RETRY_AFTER) if wait.isdecimal() else 0)
        if status in (404, 405) or status < 400:
            raise UserError(f"{self.url}/chat/completions gave {cause}. Check --url and --served-model.")
        raise Refused(cause)

    def _exchange(
        self, method: str, path: str, content: str | None, seconds: float
    ) -> tuple[int, bytes, httpx.Headers]:
        body, timeout = bytearray(), httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        try:
            with self._http.stream(method, f"{self.url}/{path}", content=content, timeout=timeout) as response:
                for piece in response.iter_bytes():
                    body += piece
                    if len(body) > MAX_REPLY_BYTES:
                        raise Unavailable(f"a reply of more than {MAX_REPLY_BYTES >> 20} MiB")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(self._masked(f"{type(error).__name__}: {error}")) from None
        if response.status_code in (401, 403):
            remedy = "Check" if self._key else "Put its key in"
            raise UserError(f"{self.url} refused access, with HTTP {response.status_code}. {remedy} {KEY_VARIABLE}.")
        return response.status_code, bytes(body), response.headers

    def _described(self, status: int, body: bytes) -> str:
        match _json(body):
            case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)}:
                pass
            case _:
                text = body.decode(errors="replace")
        return f"HTTP {status}: {' '.join(self._masked(text)[:300].split())}".removesuffix(": ")

    def _masked(self, text: str) -> str:
        return text.replace(self._key, "[secret]") if self._key else text


def _json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _reply_in(body: Any) -> Reply:
    match body:
        case {"choices": [{"finish_reason": str(reason)}, *_]} if reason in _UNFINISHED:
            raise Unavailable(f"the server ended the reply with '{reason}'")
        case {"choices": [{"message": dict(message)} as choice, *_]} if _has_text(message):
            text, truncated = message.get("content") or "", choice.get("finish_reason") == "length"
        case _:
            raise Unavailable("the reply is not a chat completion")
    # A server's parser moves the thinking into a field of its own, and drops the tags that the rewards look for.
    thinking = message.get("reasoning_content") or message.get("reasoning")
    if thinking and isinstance(thinking, str):
        text = f"<think>{thinking}{END_OF_THINKING}{text}" if text else f"<think>{thinking}"
    return Reply(text, truncated)


def _has_text(message: dict[str, Any]) -> bool:
    return isinstance(message.get("content"), str | None) and bool({"content", "reasoning_content"} & message.keys())
