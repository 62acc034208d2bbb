#!/usr/bin/env bash
# Install as the launch scripts do on their first use, for the rl-train command.
source "$(dirname -- "${BASH_SOURCE[0]}")/setup.sh"
use_trainer_python
echo "Ready: $PYTHON -m rl_train_slime" >&2
