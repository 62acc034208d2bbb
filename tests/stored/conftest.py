import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rl_train_slime.cli import app


@pytest.fixture(scope="session")
def stored():
    """The originals, which tests only read."""
    return Path(__file__).with_name("c6e3c6a")


@pytest.fixture(autouse=True)
def copies_in_the_working_folder(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def rl_train():
    """Run a command in this process, and return what it printed."""

    def invoke(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield invoke
    for number, handler in handlers.items():
        signal.signal(number, handler)
