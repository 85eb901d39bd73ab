#!/usr/bin/env bash
# Regenerates toolwave.v1 from protos/. With --check, fails if the committed code is stale.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PWD/.venv/bin:$PATH"
committed=clients/python/src
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

python -m grpc_tools.protoc -I protos protos/toolwave/v1/*.proto \
  --python_out="$out" --grpc_python_out="$out" \
  --mypy_out=quiet:"$out" --mypy_grpc_out=quiet:"$out"

if [[ ${1-} == --check ]]; then
  diff -r -x __init__.py -x py.typed -x __pycache__ "$committed/toolwave/v1" "$out/toolwave/v1" ||
    { echo "The generated code is stale. Run: make protos" >&2; exit 1; }
else
  cp -r "$out/toolwave" "$committed"
fi
