#!/usr/bin/env bash
# Install, then train a small model on this machine. Usage: quickstart.sh [KEY=VALUE...]
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
extras=local
for setting in "$@"; do
  if [[ $setting == sandbox.backend=*wasm* ]]; then extras=local,wasm; fi
done
use_venv "$extras"
exec "$PYTHON" -P -m rl_train_slime run quickstart "$@"
