#!/bin/sh
# Runs batch.json in a scratch folder. Its test step fails on purpose, so its release is skipped.
workspace=$(mktemp -d)
trap 'rm -rf "$workspace"' EXIT
toolwave run "$(dirname "$0")/batch.json" --workspace "$workspace" "$@"
[ $? -eq 1 ] && [ -f "$workspace/app.tar" ] && [ ! -e "$workspace/release.tar" ]
