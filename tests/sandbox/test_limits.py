import pytest

from rl_train_slime.sandbox import Ending


@pytest.mark.parametrize("preamble", ["", "import signal; signal.signal(signal.SIGPROF, signal.SIG_IGN)"])
def test_an_endless_loop_times_out_and_keeps_its_messages(run, preamble):
    outcome = run(f"{preamble}\nsend('begun')\nwhile True: print('x' * 1000)", cpu_seconds=0.2)
    assert (outcome.ending, outcome.messages) == (Ending.TIMEOUT, ["begun"])


def test_waiting_is_not_cpu_time(run):
    assert run("import time; time.sleep(0.5)", cpu_seconds=0.2).ending == Ending.FINISHED


def test_endless_sleep_meets_the_backstop(run):
    outcome = run("import time; time.sleep(1000)", cpu_seconds=0.05)
    assert outcome.ending == Ending.TIMEOUT
    assert "waiting" in outcome.detail


def test_memory_is_capped(run):
    assert run("bytes(32 << 20)", memory_mb=64).ending == Ending.FINISHED
    assert run("bytes(128 << 20)", memory_mb=64).ending == Ending.MEMORY


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("open('big', 'wb').write(bytes(32 << 20))", "File too large"),
        ("for n in range(20): open(str(n), 'wb').truncate(15 << 20)\ntime.sleep(60)", "scratch folder"),
        ("[os.pipe() for _ in range(100)]", "Too many open files"),
        ("for _ in range(80): threading.Thread(target=time.sleep, args=[60]).start()\ntime.sleep(60)", "threads"),
        ("while True: send('x' * 10_000)", "too much"),
        ("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed"),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(0)", "exited early"),
        ("os.abort()", "signal"),
        # These would look like a failure of the sandbox, which keeps an answer from being scored.
        ("os.kill(os.getpid(), 9)", "PermissionError"),
        ("os.close(3)", "PermissionError"),
        ("resource.setrlimit(resource.RLIMIT_CPU, (1, 1))", "not allowed"),
    ],
)
def test_misbehaviour_ends_that_job_alone(run, source, detail):
    outcome = run(f"import os, resource, sys, threading, time\n{source}")
    assert outcome.ending == Ending.ABORTED
    assert detail in outcome.detail
    assert run("send(1)").messages == [1]


def test_a_blind_write_forges_no_report(run):
    outcome = run("""import os; os.write(3, b'\\n["message", 1]\\n["ended", ["finished", ""]]\\n'); os._exit(0)""")
    assert (outcome.ending, outcome.messages) == (Ending.ABORTED, [])


def test_jobs_share_no_state(run):
    run("import json; json.mark = 1")
    assert run("import json; send(hasattr(json, 'mark'))").messages == [False]
