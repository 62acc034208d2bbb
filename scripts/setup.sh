# Sourced by the other scripts. Each function sets PYTHON to an interpreter that has this package.
# shellcheck shell=bash
set -euo pipefail

CHECKOUT=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

# Install into .venv with the given extras, unless that was done since the requirements last changed.
use_venv() {
  local extras=${1:-} venv=$CHECKOUT/.venv
  local stamp=$venv/.installed-${extras:-core} wanted
  wanted="$CHECKOUT $(cat "$CHECKOUT/pyproject.toml" "$CHECKOUT/constraints.txt" | cksum)"
  PYTHON=$venv/bin/python
  if [[ -x $PYTHON && -f $stamp && $(<"$stamp") == "$wanted" ]]; then return; fi
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Error: python3 must be Python 3.11 or later. Put one first on your PATH." >&2
    exit 1
  fi
  echo "Installing into $venv..." >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" >&2
  "$PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile \
    --constraint "$CHECKOUT/constraints.txt" --editable "$CHECKOUT${extras:+[$extras]}" >&2
  # pip would compile on one core, and the packages' own tests too. Some ship files for a newer Python, which fail.
  "$PYTHON" -W ignore -m compileall -qq -j0 -x /site-packages/.*/tests/ "$venv/lib" || true
  echo "$wanted" >"$stamp"
  echo "$wanted" >"$venv/.installed-core"
}

# slime must run under the container's own Python, which a .venv would hide.
use_trainer_python() {
  PYTHON=python3
  local installed
  installed=$(python3 -P -c 'import rl_train_slime as package; print(package.__path__[0])' 2>/dev/null) || true
  if [[ $installed -ef $CHECKOUT/rl_train_slime ]] && has_package rl-train-slime; then return; fi
  if has_package sglang && has_package ray; then
    echo "Installing rl-train-slime beside SGLang and Ray..." >&2
    install_keeping_packages
  else
    use_venv ""
  fi
}

# Every package is pinned to the version it has, so that pip fails rather than replace one.
install_keeping_packages() {
  local pins
  pins=$(mktemp)
  python3 -m pip list --format=freeze --exclude-editable --exclude rl-train-slime >"$pins"
  python3 -m pip install --quiet --disable-pip-version-check --constraint "$pins" --editable "$CHECKOUT" >&2
  rm "$pins"
}

has_package() {
  python3 -c 'import importlib.metadata, sys; importlib.metadata.version(sys.argv[1])' "$1" 2>/dev/null
}
