#!/usr/bin/env bash
# Installs the outside programs and the model that `make test-components` tests against,
# into .components/.
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba > /dev/null ||
  { echo "The components come from conda-forge; install micromamba first." >&2; exit 1; }

components=$PWD/.components
mkdir -p "$components/bin"

# Each program has its own prefix, so that changing one leaves the others installed, and the
# tools that its dependencies bring stay off the tests' PATH.
install_program() {
  local program=$1 package=$2 prefix=$components/$1
  if [[ $(cat "$prefix/package" 2> /dev/null) != "$package" || ! -x $prefix/bin/$program ]]; then
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels \
      --channel conda-forge "$package"
    echo "$package" > "$prefix/package"
  fi
  ln -sf "../$program/bin/$program" "$components/bin/$program"
}

install_npm() {
  local program=$1 package=$2 prefix=$components/$1
  if [[ $(cat "$prefix/package" 2> /dev/null) != "$package" || ! -x $prefix/bin/$program ]]; then
    command -v npm > /dev/null ||
      { echo "$program comes from npm; install Node.js first." >&2; exit 1; }
    rm -rf "$prefix"
    npm install --global --prefix "$prefix" --loglevel error --no-audit --no-fund \
      --no-update-notifier "$package" > /dev/null
    echo "$package" > "$prefix/package"
  fi
  ln -sf "../$program/bin/$program" "$components/bin/$program"
}

install_pypi() {
  local program=$1 package=$2 prefix=$components/$1
  if [[ $(cat "$prefix/package" 2> /dev/null) != "$package" || ! -x $prefix/bin/$program ]]; then
    .venv/bin/uv venv --quiet --clear --python .venv/bin/python "$prefix"
    .venv/bin/uv pip install --quiet --compile-bytecode --python "$prefix/bin/python" "$package"
    echo "$package" > "$prefix/package"
  fi
  ln -sf "../$program/bin/$program" "$components/bin/$program"
}

install_model() {
  local repository=$1 model=$components/$2 scratch=$components/scratch recipe
  recipe="$repository $(cksum < scripts/to_gguf.py)"
  if [[ $(cat "$model.recipe" 2> /dev/null) != "$recipe" || ! -f $model ]]; then
    rm -rf "$scratch"
    python3 -m venv "$scratch"
    "$scratch/bin/pip" install --quiet --disable-pip-version-check --no-compile \
      gguf huggingface_hub numpy safetensors
    # An environment may set this wait to decades, which overflows the HTTP client's poll.
    HF_HUB_ETAG_TIMEOUT=600 "$scratch/bin/hf" download --quiet "$repository" \
      config.json tokenizer.json model.safetensors --local-dir "$scratch/checkpoint" > /dev/null
    # Moved into place afterwards, so that an interrupted run leaves no half-written model.
    "$scratch/bin/python" scripts/to_gguf.py "$scratch/checkpoint" "$scratch/model.gguf"
    mv "$scratch/model.gguf" "$model"
    echo "$recipe" > "$model.recipe"
    rm -rf "$scratch"
  fi
}

install_program grpcurl grpcurl
install_program valkey-server valkey-server
# The tests rely on this build's replies, and the default variant may bring gigabytes of CUDA.
install_program llama-server 'llama.cpp=9222=cpu_mkl*'
# The tests pass flags that Jaeger 2 no longer has.
install_program jaeger-all-in-one 'jaeger-all-in-one=1.31'
# docs/agents.md gives the set-up for these versions.
install_npm opencode opencode-ai@1.19.6
install_npm codex @openai/codex@0.177.4
install_npm mcp-server-filesystem @modelcontextprotocol/server-filesystem@2026.8.31
install_pypi mcp-server-git mcp-server-git==2026.10.19
# That server needs a later git than Debian 12 has.
install_program git 'git>=2.52'
install_model HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf
