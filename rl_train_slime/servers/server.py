"""What the two servers share: how they start and stop, their health and metrics, and the form of their errors."""

import contextlib
import os
import resource
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from pydantic import BaseModel
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rl_train_slime.errors import UserError
from rl_train_slime.servers.gate import MIB, Gate, Refused
from rl_train_slime.servers.settings import Settings

_MISTAKES_SHOWN = 5
_OPEN_FILES = 65536


class Service(Protocol):
    """A server's work. It belongs to no event loop."""

    @property
    def is_broken(self) -> bool: ...

    def describe(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class Error(BaseModel):
    detail: str
    rewards: None = None


SettingsType = TypeVar("SettingsType", bound=Settings)
ServiceType = TypeVar("ServiceType", bound=Service)


class Server(Generic[SettingsType, ServiceType]):
    """Making one reads no setting and loads nothing, so that its module always imports."""

    def __init__(
        self,
        name: str,
        settings: type[SettingsType],
        make_service: Callable[[SettingsType, CollectorRegistry], ServiceType],
        *,
        body_limit: int,
    ) -> None:
        self._name, self._settings, self._make_service, self._body_limit = name, settings, make_service, body_limit
        self._routes: list[str] = []
        self._running: tuple[ServiceType, Gate, CollectorRegistry] | None = None
        # FastAPI's pages of documentation would load scripts from another host.
        self.app = FastAPI(title=f"rl-train {name}", version="1", docs_url=None, redoc_url=None)
        self.app.add_middleware(self._in_front_of)
        self.app.exception_handler(RequestValidationError)(_refuse_mistakes)
        self.app.get("/health")(self.health)
        self.app.get("/metrics", response_class=PlainTextResponse)(self.metrics)

    @property
    def service(self) -> ServiceType:
        return self.start()[0]

    def route(self, path: str) -> Callable[[Callable[..., Any]], Any]:
        """A decorator for a POST route whose requests queue."""
        self._routes.append(path)
        meanings = {
            400: "The body cannot be read.",
            401: "A caller from elsewhere gave no valid token.",
            408: "The body stopped arriving.",
            413: f"The body is over {self._body_limit // MIB} MiB.",
            422: "A field is missing or wrong.",
            429: "The queue is full. Retry-After says when to try again.",
            500: "The server failed on this request.",
            503: "The server cannot work just now.",
        }
        errors: dict[int | str, Any] = {code: {"model": Error, "description": text} for code, text in meanings.items()}
        return self.app.post(path, responses=errors, response_model_exclude_none=True)

    def start(self) -> tuple[ServiceType, Gate, CollectorRegistry]:
        if self._running is None:
            settings, registry = self._settings.read(os.environ), CollectorRegistry()
            ProcessCollector(registry=registry)
            _allow_many_connections()
            gate = Gate(settings, self._routes, self._body_limit, registry)
            self._running = self._make_service(settings, registry), gate, registry
        return self._running

    def stop(self) -> None:
        if self._running:
            self._running[0].close()
            self._running = None

    async def health(self) -> dict[str, Any]:
        """Answers once the server is ready, even while its queue is full."""
        return {"status": "ok", "server": self._name, **self.service.describe()}

    async def metrics(self) -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(self.start()[2]), media_type=CONTENT_TYPE_LATEST)

    def _in_front_of(self, app: ASGIApp) -> ASGIApp:
        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":
                await self._live(receive, send)
            elif scope["type"] == "http":
                await self.start()[1].handle(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return handle

    async def _live(self, receive: Receive, send: Send) -> None:
        """FastAPI's own lifespan would report a user's mistake as a traceback."""
        await receive()
        try:
            self.start()
        except UserError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return
        except Exception as error:
            # Unless it is told, uvicorn takes an exception here for an app that has no lifespan, and serves it.
            await send({"type": "lifespan.startup.failed", "message": f"{type(error).__name__}: {error}"})
            raise
        await send({"type": "lifespan.startup.complete"})
        await receive()  # uvicorn sends this once every request has its reply.
        self.stop()
        await send({"type": "lifespan.shutdown.complete"})


def _allow_many_connections() -> None:
    """Under the usual 1,024 open files, a flood would get no 429s, and would leave the sandbox none for its pipes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


async def _refuse_mistakes(request: Request, error: RequestValidationError) -> NoReturn:
    """FastAPI's own reply quotes the input, and fails on one that holds NaN or half of a surrogate pair."""
    mistakes = [_describe_mistake(each) for each in error.errors()[:_MISTAKES_SHOWN]]
    raise Refused(422, " ".join(mistakes))


def _describe_mistake(mistake: dict[str, Any]) -> str:
    if mistake["type"] == "json_invalid":
        return f"The body is not valid JSON, at character {mistake['loc'][-1]}."
    field = ".".join(map(str, mistake["loc"][1:]))
    if field or mistake["type"] == "value_error":
        return f"{field or 'The body'}: {mistake['msg']}."
    return "The body must be a JSON object, sent with 'Content-Type: application/json'."
