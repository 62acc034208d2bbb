#!/usr/bin/env bash
# Install, then train a small model on this machine. Usage: quickstart.sh [KEY=VALUE...]
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
use_venv local
exec "$PYTHON" -P -m rl_train_slime run quickstart "$@"
