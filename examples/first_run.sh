#!/usr/bin/env bash
# What `make run` does: starts a daemon, streams one answer from it, and stops it.
set -euo pipefail

folder=$(mktemp -d)
export STEPRING_TARGET="unix:$folder/stepring.sock"

stepring serve --model "$MODEL" ${REVISION:+--revision="$REVISION"} \
    --listen "$STEPRING_TARGET" --log-format text &
daemon=$!
trap 'kill "$daemon" 2>/dev/null && wait "$daemon"; rm -rf "$folder"' EXIT

# The daemon has its own deadlines for loading, and says why if it gives up.
until stepring health --wait 2 >/dev/null 2>&1; do
    kill -0 "$daemon" 2>/dev/null || { wait "$daemon" && exit 1; exit; }
done

printf '\n> %s\n\n' "$PROMPT"
stepring generate --chat -- "$PROMPT"
echo

kill "$daemon"
wait "$daemon"
