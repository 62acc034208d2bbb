"""The confinement of compilers and of compiled programs."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import wait_for
from support.contests import needs_compiler

from rl_train_slime.sandbox import EndReason, Limits
from rl_train_slime.sandbox.programs.probe import try_compiled_protections
from rl_train_slime.sandbox.programs.runner import CompileError, ProgramRunner

pytestmark = needs_compiler


@pytest.fixture(scope="module")
def runner():
    with contextlib.closing(ProgramRunner(Limits())) as made:
        yield made


def running_program(other_than=None):
    def find():
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.cmdline() == ["program"] and child != other_than:
                    return child
        return None

    return wait_for(find, seconds=60)


@pytest.mark.slow  # `doctor`'s own test tries them too.
def test_every_protection_holds_under_landlock_and_all_but_public_files_under_uid():
    assert all(try_compiled_protections("landlock").values())
    if os.geteuid() == 0:
        assert all(holds != ("any user" in name) for name, holds in try_compiled_protections("uid").items())


@pytest.mark.parametrize("line", ['#include "{}"', 'asm(".incbin \\"{}\\"");'])
def test_the_compiler_cannot_read_a_file_of_ours(runner, line):
    with pytest.raises(CompileError, match=r"Permission denied|file not found"):
        runner.build_solution("cpp", [f"{line.format(__file__)}\nint main() {{}}"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "bomb",
    [
        '#include "/dev/urandom"',
        "#define A0 0,0\n" + "".join(f"#define A{n + 1} A{n},A{n}\n" for n in range(40)) + "int a[] = {A40};",
        "#if __INCLUDE_LEVEL__ < 99\n#include __FILE__\n#include __FILE__\n#endif",
    ],
)
def test_a_compile_bomb_fails_alone(bomb):
    with contextlib.closing(ProgramRunner(Limits(), compile_seconds=2)) as runner:
        with pytest.raises(CompileError, match=r"the compiler used more than|out of memory"):
            runner.build_solution("cpp", [bomb])
        assert runner.build_solution("cpp", ["int main() {}"])


def test_the_usual_header_is_precompiled_and_may_be_included_twice(runner):
    assert list(runner.toolchain("cpp").support_folder.glob("bits/*.gch"))
    assert runner.build_solution("cpp", ["#include <bits/stdc++.h>\n#include <bits/stdc++.h>\nint main() {}"])


def test_a_program_gains_no_privilege_ignores_outside_signals_and_dies_with_its_server(runner):
    program = runner.build_solution("cpp", ['extern "C" int sleep(int);\nint main() { sleep(2); }'])
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(runner.run, runner.solution_task(program, b"", 1, 64, 100))
        first = running_program()
        status = dict(line.split(":\t") for line in Path(f"/proc/{first.pid}/status").read_text().splitlines())
        assert (int(status["CapPrm"], 16) & ~0b110, status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
        first.parent().kill()
        second = running_program(other_than=first)  # The job is run again.
        assert not first.is_running() or first.status() == psutil.STATUS_ZOMBIE
        second.send_signal(signal.SIGTERM)
        [outcome] = outcomes.result()
    assert (outcome.end_reason, outcome.status) == (EndReason.FINISHED, 0)


def test_a_compile_error_has_each_error_without_its_notes(runner):
    with pytest.raises(CompileError) as raised:
        runner.build_solution("cpp", ["void f(int);\nvoid f(char *);\nint main() { f(1, 2);\nreturn x; }"])
    assert (str(raised.value).count("error:"), "note:" in str(raised.value)) == (2, False)
    assert "3 | int main() { f(1, 2);" in str(raised.value)
    assert "void f(" not in str(raised.value)
