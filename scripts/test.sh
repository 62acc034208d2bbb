#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go to pytest.
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
use_venv local,wasm,dev
cd "$CHECKOUT"
PATH=$(dirname -- "$PYTHON"):$PATH
ruff check
ruff format --check
shellcheck --external-sources --source-path=scripts scripts/*.sh .ci/run
mypy
lint-imports
# The tests start hundreds of interpreters, which would each compile the package if bytecode is not written.
"$PYTHON" -m compileall -q rl_train_slime
# One thread for torch, since its threads spin while they wait for a core that the other worker has.
OMP_NUM_THREADS=1 exec pytest --numprocesses=2 --dist=loadfile "$@"
