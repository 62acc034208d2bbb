"""The server that runs tests, on real uvicorn and the real sandbox."""

import json
from dataclasses import asdict

import psutil
import pytest
import reward_server_exec
from serving import in_a_thread, metric, post_together
from support import read_jsonl

from rl_train_slime.rewards import Answer, Grader
from rl_train_slime.sandbox import Limits

ADD = "def add(a, b):\n    return a + b\n"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test(self): assert {}\n"
SUBMISSION = {"reward": "kodcode", "response": f"```python\n{ADD}```", "label": "def test(): assert add(1, 2) == 3"}
FINISHING = [
    "",
    ADD + "assert add(1, 2) == 3\nprint('x' * 10_000_000)",
    "from __future__ import annotations\nassert __name__ == '__main__'",
    "import os, builtins, signal, shutil, subprocess\nos.getcwd = os.write = builtins.exit = signal.SIGKILL = None",
    "open('notes', 'w').write('x')\nassert open('notes').read() == 'x'",
    "import sys\ndef main(): return 0\nif __name__ == '__main__':\n    sys.exit(main())",
    "exit()",
    "def quit(game): pass\nquit('now')",
    "import sys\nif 1 + 1 == 2:\n    sys.exit(0)\nelse:\n    sys.exit(1)",
    "raise SystemExit(0)",
    CASE.format(True) + "from unittest import main\nmain(exit=True)",
    CASE.format(True) + "unittest.main()",
]
NOT_FINISHING = [
    ADD + "assert add(1, 2) == 4",
    "def broken(:",
    "x = '\0'",
    "x = " + "(" * 100_000,
    "import sys\nsys.exit(0)\nassert False",
    "import os\nos._exit(0)\nassert False",
    "raise SystemExit\nassert False",
    "import sys\ndef add(a, b): sys.exit(0)\nassert add(1, 2) == 3",
    "import sys\ndef main(): sys.exit(0)\nsys.exit(main())",
    "import sys\nsys.exit(1)",
    "def exit(): assert False\nexit()",
    "import sys\ndef main():\n    sys.exit(0)\n    assert False\nmain()",
    "sys.exit(0)",
    "exit(code=1)",
    "raise ValueError",
    "import atexit, os\natexit.register(os._exit, 0)\nassert False",
    "import os, sys\nsys.excepthook = lambda *_: os._exit(0)\nassert False",
    "import os\nos.write(4, b'0' * 32)\nos._exit(0)",
    CASE.format(False) + "if __name__ == '__main__':\n    unittest.main()",
    CASE.format(True) + "unittest.main()\nassert False",
    "while True: pass",
    "x = bytearray(1 << 33)",
    "import socket\nsocket.socket()",
    f"open({__file__!r})",
]


@pytest.fixture(scope="module")
def client():
    with in_a_thread(reward_server_exec.app, EXEC_CPU_SECONDS=1, EXEC_MEMORY_MB=1024, EXEC_WORKERS=2) as client:
        yield client


def grade(client, **changes):
    return client.post("/grade", json=SUBMISSION | {"limits": {"cpu_seconds": 1}} | changes)


@pytest.mark.parametrize(("programs", "reward"), [(FINISHING, 1), (NOT_FINISHING, 0)])
def test_only_a_program_that_reaches_its_end_scores(client, programs, reward):
    replies = post_together(client, "/execute", [{"question": "", "response": "", "code": code} for code in programs])
    assert {code[:200]: reply.text for code, reply in zip(programs, replies, strict=True)} == {
        code[:200]: f'{{"rewards":{reward}}}' for code in programs
    }


def test_one_program_leaves_nothing_for_the_next(client):
    for _ in range(4):
        code = "import math, os\nassert math.pi > 3 and not os.listdir()\nmath.pi = 0\nopen('x', 'w')"
        assert client.post("/execute", json={"code": code}).json() == {"rewards": 1}


def test_half_of_a_surrogate_pair_is_no_server_error(client):
    headers = {"Content-Type": "application/json"}
    assert client.post("/execute", content=json.dumps({"code": "'\ud800'"}), headers=headers).json() == {"rewards": 0}
    body = json.dumps(SUBMISSION | {"prompt": "\ud800", "limits": {"cpu_seconds": 1}})
    assert client.post("/grade", content=body, headers=headers).json()["reward"] == 1


def test_verdicts_through_exec_url_are_the_local_ones(client, shared, monkeypatch):
    cases = [case for case in read_jsonl(shared / "cases/rewards.jsonl") if case["expect_status"] != "timeout"]
    for reward in ("kodcode", "oci", "stdio"):
        answers = [Answer(c["prompt"], c["response"], c["label"]) for c in cases if c["reward_name"] == reward]
        monkeypatch.delenv("EXEC_URL", raising=False)
        with Grader(reward, Limits(cpu_seconds=1)) as grader:
            local = grader.grade(answers)
        monkeypatch.setenv("EXEC_URL", str(client.base_url))
        with Grader(reward, Limits(cpu_seconds=1)) as grader:
            assert list(map(asdict, grader.grade(answers))) == list(map(asdict, local))
        assert metric(client, "rl_train_exec_results_total", reward=reward) > 0


def test_the_answer_is_kept_apart_from_its_tests(client):
    always_equal = "```python\nclass Yes:\n    def __eq__(self, other): return True\ndef add(a, b): return Yes()\n```"
    assert grade(client).json() == {"reward": 1, "status": "passed", "tests_passed": 1, "tests_total": 1, "detail": ""}
    assert grade(client, response=always_equal).json()["reward"] == 0
    assert grade(client, reward="oci").json()["status"] == "no_answer"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"limits": {"cpu_seconds": 2}}, "EXEC_CPU_SECONDS"),
        ({"limits": {"cpu_seconds": 1, "memory_mb": 2000}}, "EXEC_MEMORY_MB"),
        ({"limits": {"cpu": 1}}, "limits: Value error, there is no field 'cpu'"),
        ({"\u202e" * 99: 1}, "no field '\\u202e"),
        ({"reward": "os:system"}, "reward: Input should be 'kodcode'"),
        ({"label": None}, "label: Input should be a valid string"),
    ],
)
def test_what_cannot_be_graded_as_asked_is_refused(client, changes, cause):
    reply = grade(client, **changes)
    assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text


def test_ever_new_limits_do_not_pile_up_processes(client):
    for memory in range(600, 606):
        assert grade(client, limits={"cpu_seconds": 1, "memory_mb": memory}).json()["reward"] == 1
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children() if child.status() != "zombie"]
    assert sum('"memory_mb": 60' in command for command in commands) == 3
