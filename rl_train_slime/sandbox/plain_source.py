"""Entries whose jobs are Python source, which may call `send`. They show what a judge and a guest can do."""

import json
import os
from typing import Any

from rl_train_slime.sandbox.contract import Host, Serve, describe_status

IN_A_JUDGE = f"{__name__}:in_a_judge"
IN_A_GUEST = f"{__name__}:in_a_guest"
STAY = "stay"
"""As a job's text, it keeps the judge for the next job."""

_SOURCE, _MESSAGES = 3, 4


def in_a_judge(serve: Serve) -> None:
    serve(_run_here, _run_source)


def in_a_guest(serve: Serve) -> None:
    serve(_relay, _run_source)


def _run_here(source: str, host: Host) -> None:
    if host.text() != STAY:
        host.retire()
    exec(source, {"send": host.send, "host": host})


def _relay(source: str, host: Host) -> None:
    host.retire()
    (source_out, source_in), (messages_out, messages_in) = os.pipe(), os.pipe()
    host.start_guest({_SOURCE: source_out, _MESSAGES: messages_in})
    with os.fdopen(source_in, "w", encoding="utf-8") as pipe:
        pipe.write(source)
    with os.fdopen(messages_out, encoding="utf-8") as lines:
        for kind, value in map(json.loads, lines):
            if kind == "message":
                host.send(value)
            elif kind == "finished":
                return
            else:
                raise (MemoryError if kind == "MemoryError" else type(kind, (Exception,), {}))(value)
    raise ChildProcessError(describe_status(host.wait_for_guest()))


def _run_source() -> int:
    def tell(kind: str, value: Any) -> None:
        os.write(_MESSAGES, json.dumps([kind, value]).encode() + b"\n")

    with open(_SOURCE, encoding="utf-8") as pipe:
        source = pipe.read()
    try:
        exec(source, {"send": lambda message: tell("message", message)})
    except BaseException as error:
        tell(type(error).__name__, str(error))
    else:
        tell("finished", None)
    return 0
