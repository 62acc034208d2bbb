"""Every forbidden attempt is aimed at a file, socket or process that the test itself made."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rl_train_slime
from rl_train_slime.sandbox import BACKENDS, Ending

IMPORTS = "import fcntl, os, resource, signal, socket, subprocess, sys\n"
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def refused(outcome):
    return outcome.ending == Ending.ABORTED and outcome.detail.startswith("PermissionError")


@pytest.fixture
def outside(tmp_path):
    file = tmp_path / "kept.txt"
    file.write_text("kept")
    return file


@each_backend
@pytest.mark.parametrize(
    "attempt",
    [
        "open(path, 'w')",
        "open(path + '.new', 'w')",
        "os.mkdir(path + '.folder')",
        "os.remove(path)",
        "os.rename(path, 'taken')",
        "os.link(path, 'linked')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.open(path, os.O_ACCMODE | os.O_TRUNC)",
        "os.chown(path, os.getuid(), os.getgid())",
        "os.setxattr(path, 'user.note', b'x')",
    ],
)
def test_files_outside_cannot_be_changed(run, outside, backend, attempt):
    assert refused(run(f"{IMPORTS}path = {str(outside)!r}\n{attempt}", backend=backend))
    assert [file.read_text() for file in outside.parent.iterdir()] == ["kept"]


@each_backend
def test_modes_and_times_outside_stay(run, outside, backend):
    before = outside.stat()
    run(f"import os; os.chmod({str(outside)!r}, 0); os.utime({str(outside)!r}, (1, 1))", backend=backend)
    assert (outside.stat().st_mode, outside.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_nothing_outside_the_installation_can_be_read(run, outside):
    for path in (outside, __file__, rl_train_slime.__file__, f"/proc/{os.getpid()}/environ"):
        assert refused(run(f"open({str(path)!r})")), path
    assert refused(run(f"import os; os.listdir({str(outside.parent)!r})"))


def test_the_checkout_is_not_on_the_import_path(run):
    [path] = run("import sys; send(sys.path)").messages
    assert str(Path(__file__).parents[2]) not in path


@each_backend
def test_ordinary_python_works(run, backend):
    source = """
        import asyncio, concurrent.futures, decimal, hashlib, pydantic_core, random, zlib
        async def answer():
            return await asyncio.to_thread(lambda: 42)
        print("discarded")
        send(asyncio.run(answer()))
        send(list(concurrent.futures.ThreadPoolExecutor(4).map(abs, [-1, -2])))
    """
    outcome = run(source, backend=backend)
    assert (outcome.ending, outcome.messages) == (Ending.FINISHED, [42, [1, 2]]), outcome.detail


def test_the_scratch_folder_works_and_starts_empty(run):
    source = """
        import os, pathlib, shutil, tempfile
        send(os.listdir())
        pathlib.Path("a.txt").write_text("text")
        folder = tempfile.mkdtemp()
        shutil.copy("a.txt", folder)
        send(pathlib.Path(folder, "a.txt").read_text())
    """
    assert [run(source).messages for _ in range(2)] == [[[], "text"]] * 2


def test_folders_that_resist_removal_are_cleared(run):
    run("import os\nos.mkdir('locked', 0)\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')")
    assert run("import os; send(os.listdir())").messages == [[]]


@each_backend
def test_there_is_no_network(run, backend):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert refused(run(f"{IMPORTS}socket.socket().connect({listener.getsockname()})", backend=backend))
    assert refused(run(f"{IMPORTS}socket.socket(socket.AF_UNIX)", backend=backend))
    assert refused(run(f"{IMPORTS}socket.socketpair(type=socket.SOCK_DGRAM)", backend=backend))


@each_backend
@pytest.mark.parametrize(
    "attempt",
    [
        "os.kill(pid, signal.SIGTERM)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-V'])",
        "os.execv(sys.executable, ['python', '-V'])",
    ],
)
def test_other_processes_are_out_of_reach(run, backend, attempt):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert refused(run(f"{IMPORTS}pid = {bystander.pid}\n{attempt}", backend=backend))
        assert bystander.poll() is None


def test_the_environment_is_clean(run, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_API_KEY", "a-secret")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [environment] = run("import os; send(dict(os.environ))", cpu_seconds=9).messages  # New limits: a new server.
    assert not {"WANDB_API_KEY", "PYTHONPATH"} & set(environment)
    assert environment["CUDA_VISIBLE_DEVICES"] == ""


def test_the_servers_descriptors_are_closed(run):
    source = """
        import os, stat
        for descriptor in range(64):
            try:
                send(stat.filemode(os.fstat(descriptor).st_mode)[0])
            except OSError:
                pass
    """
    assert run(source).messages == ["c", "c", "c", "p"]


def test_it_runs_from_a_folder_of_symlinks(tmp_path):
    (tmp_path / "rl_train_slime").symlink_to(Path(rl_train_slime.__file__).parent)
    program = "from rl_train_slime import sandbox; sandbox.check_backend(sandbox.Limits()); print(sandbox.__file__)"
    result = subprocess.run(
        [sys.executable, "-P", "-c", program], env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert result.stdout.startswith(str(tmp_path)), result.stderr
