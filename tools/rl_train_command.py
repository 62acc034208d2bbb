"""Run an rl-train command under any Python, installing the package first as the launch scripts do."""

import os
import sys
from pathlib import Path

SETUP = Path(__file__).resolve().parents[1] / "scripts" / "setup.sh"
INSTALL_AND_RUN = 'source "$0"; use_trainer_python; exec "$PYTHON" -P -m rl_train_slime "$@"'


def run(command: str) -> None:
    sys.argv.insert(1, command)
    try:
        from rl_train_slime.cli import main
    except ImportError:
        os.execvp("bash", ["bash", "-c", INSTALL_AND_RUN, str(SETUP), *sys.argv[1:]])
    main()
