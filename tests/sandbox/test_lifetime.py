import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rl_train_slime.sandbox import Limits, Sandbox, SandboxFault
from rl_train_slime.sandbox.probe import RUN_SOURCE

SLEEP = "import time; open('asleep', 'w'); time.sleep(1000)"


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def once_asleep(server):
    """The server's child and scratch folder."""
    scratch = Path(server.cwd())
    eventually((scratch / "asleep").exists)
    return server.children()[0], scratch


@pytest.fixture
def sandbox():
    with contextlib.closing(Sandbox(RUN_SOURCE, Limits())) as sandbox:
        yield sandbox


@pytest.fixture
def server(sandbox):
    return psutil.Process(sandbox.run("import os; send(os.getppid())").messages[0])


@pytest.mark.parametrize("victim", ["server", "child"])
def test_a_kill_from_outside_is_a_fault_and_the_next_job_runs(sandbox, server, victim):
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(sandbox.run, SLEEP)
        child, scratch = once_asleep(server)
        {"server": server, "child": child}[victim].kill()
        with pytest.raises(SandboxFault):
            job.result()
    eventually(lambda: is_gone(child))
    assert not scratch.exists()
    assert sandbox.run("send(1)").messages == [1]


def test_a_server_that_died_while_idle_is_replaced(sandbox, server):
    server.kill()
    eventually(lambda: is_gone(server))
    assert sandbox.run("send(1)").messages == [1]


def test_closing_ends_a_job_that_is_under_way(sandbox, server):
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(sandbox.run, SLEEP)
        child, scratch = once_asleep(server)
        sandbox.close()
        with pytest.raises(SandboxFault):
            job.result()
    assert is_gone(child) and is_gone(server) and not scratch.exists()
    with pytest.raises(SandboxFault, match="closed"):
        sandbox.run("")


def test_nothing_outlives_a_killed_caller():
    program = (
        "from rl_train_slime.sandbox import Limits, Sandbox\n"
        f"sandbox = Sandbox({RUN_SOURCE!r}, Limits())\n"
        "print(*sandbox.run('import os; send(os.getppid())').messages, flush=True)\n"
        f"sandbox.run({SLEEP!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as caller:
        try:
            server = psutil.Process(int(caller.stdout.readline()))
            child, scratch = once_asleep(server)
        finally:
            caller.kill()
    eventually(lambda: is_gone(server) and is_gone(child))
    assert not scratch.exists()


def test_jobs_leak_no_descriptors(sandbox, server):
    before = server.num_fds(), psutil.Process().num_fds()
    for source in ["send(1)", "import os; os._exit(1)", "open('file', 'w')"] * 10:
        sandbox.run(source)
    assert (server.num_fds(), psutil.Process().num_fds()) == before
    assert not server.children()


def test_an_entry_that_cannot_start_says_why():
    sandbox = Sandbox("absent_module:start", Limits())
    with contextlib.closing(sandbox), pytest.raises(SandboxFault, match="absent_module"):
        sandbox.run("")
