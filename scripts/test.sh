#!/usr/bin/env bash
# Install, then lint, type-check and test. Arguments go to pytest.
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
use_venv local,dev
cd "$CHECKOUT"
PATH=$CHECKOUT/.venv/bin:$PATH
ruff check
ruff format --check
shellcheck --external-sources --source-path=scripts scripts/*.sh .ci/run
mypy
lint-imports
exec pytest "$@"
