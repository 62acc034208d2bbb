"""Runs a label that is a pytest file, with real pytest and without the file ever being on disk.

The fork server serves from inside a pytest session that has started and collected nothing, so each child
inherits a configured pytest and pays only for its own tests.
"""

import ast
import os
from collections.abc import Generator
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest

from rl_train_slime.rewards.harness.trial import TESTS_FILE, Tally, compile_tests, describe, run_trial
from rl_train_slime.sandbox import Serve

# They write files, print, or install handlers, and no test can depend on them.
_UNUSED_PLUGINS = (
    *("cacheprovider", "stepwise", "faulthandler", "junitxml", "pastebin", "doctest"),
    *("setuponly", "setupplan", "unraisableexception", "threadexception", "terminal"),
)
_WARM_UP = {
    "prompt": "",
    "blocks": ["def one(): return 1"],
    "label": "def test_right(): assert one() == 1\ndef test_wrong(): assert one() == 2",
}


def start(serve: Serve) -> None:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-c", os.devnull, f"--rootdir={Path.cwd()}", f"--basetemp={Path.cwd() / 'tmp'}", "--noconftest"]
    options += ["--capture=no", "--assert=plain", *(f"-pno:{name}" for name in _UNUSED_PLUGINS)]
    pytest.main(options, plugins=[_Runner(serve)])


class _InMemoryModule(pytest.Module):
    module_object: ModuleType

    def _getobj(self) -> ModuleType:
        return self.module_object


class _Runner:
    """The pytest plug-in that takes the session over, and hears how each test went."""

    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._answers_objects: set[int] = set()
        self._collection_errors: list[str] = []
        self._reports: list[pytest.TestReport] = []
        self._errors: list[BaseException] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        self._session = session
        session.config.option.tbstyle = "native"  # pytest's own style parses source files for each failure.
        handler = partial(run_trial, partial(PytestFile, self))
        handler(_WARM_UP, lambda _: None)  # Fills the caches and does the imports that pytest delays.
        self._serve(handler)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, obj: object) -> list[pytest.Item] | None:
        """Nothing that came from the answer is a test, whatever its name."""
        return [] if isinstance(collector, pytest.Module) and id(obj) in self._answers_objects else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._collection_errors.append(str(report.longrepr).strip().rpartition("\n")[2])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.excinfo:
            self._errors.append(call.excinfo.value)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def collect(self, tests: ModuleType, solution: ModuleType) -> list[pytest.Item]:
        self._answers_objects = set(map(id, vars(solution).values()))
        collector = _InMemoryModule.from_parent(self._session, path=self._session.path / TESTS_FILE)
        collector.module_object = tests
        items = list(self._session.genitems(collector))
        if self._collection_errors:
            raise ValueError(self._collection_errors[0])
        return [item for item in items if not _switched_off(item)]

    def failure_of(self, item: pytest.Item, following: pytest.Item | None) -> str | None:
        """Run one test. Only a plain pass is no failure, since the answer can cause a skip."""
        self._reports, self._errors = [], []
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if any(isinstance(error, MemoryError) for error in self._errors):
            raise MemoryError
        if any(report.when == "call" for report in self._reports) and all(report.passed for report in self._reports):
            return None
        return f"{item.name[:100]}: {describe(self._errors[0]) if self._errors else 'did not pass'}"


class PytestFile:
    module_name = TESTS_FILE.removesuffix(".py")

    def __init__(self, runner: _Runner, label: str) -> None:
        self._runner = runner
        self.source = label
        self.tree = ast.parse(label)
        self.total = _count_test_functions(self.tree.body)

    def run(self, tests: ModuleType, solution: ModuleType) -> Tally:
        try:
            exec(compile_tests(self.tree.body), vars(tests))
            items = self._runner.collect(tests, solution)
        except MemoryError:
            raise
        except BaseException as error:
            return Tally(0, self.total, f"the tests did not collect: {describe(error)}")
        if not items:
            return Tally(0, 0, "the label has no tests to run")
        outcomes = map(self._runner.failure_of, items, [*items[1:], None])
        failures = [failure for failure in outcomes if failure]
        return Tally(len(items) - len(failures), len(items), failures[0] if failures else "")


def _count_test_functions(body: list[ast.stmt]) -> int:
    functions = {node.name for node in body if isinstance(node, ast.FunctionDef) and node.name.startswith("test")}
    return len(functions) + sum(_count_test_functions(node.body) for node in body if isinstance(node, ast.ClassDef))


def _switched_off(item: pytest.Item) -> bool:
    """The tests' own marks say that this one proves nothing, so it counts neither way."""
    for mark in item.iter_markers():
        if mark.name == "skip":
            return True
        conditions = mark.args or (mark.kwargs.get("condition", True),)
        if mark.name in ("skipif", "xfail") and any(value and not isinstance(value, str) for value in conditions):
            return True
    return False
