#!/usr/bin/env bash
# Puts toolwave's wheel in DIR, with those of its runtime dependencies at the locked versions.
# It needs cargo, uv and pip.
set -euo pipefail
wheels=$(realpath -m "${1:?usage: $0 DIR}")
cd "$(dirname "$0")/.."

uv build --quiet --wheel --no-create-gitignore --out-dir "$wheels"

# The lock also has the development tools. Compiling over a copy drops those, and keeps the
# versions and hashes of the rest.
runtime=$(mktemp)
trap 'rm "$runtime"' EXIT
cp requirements.lock "$runtime"
uv pip compile --quiet --generate-hashes --constraints requirements.lock pyproject.toml -o "$runtime"
pip download --quiet --disable-pip-version-check --require-hashes --no-deps --only-binary :all: \
  --requirement "$runtime" --dest "$wheels"
