#!/usr/bin/env bash
# Installs this checkout for the python3 on PATH. It fails rather than change what is installed.
set -euo pipefail
cd "$(dirname "$0")/.."

pins=$(mktemp)
trap 'rm "$pins"' EXIT
# Some of Ubuntu's own packages have versions that pip cannot read back.
python3 -m pip list --format=freeze --exclude-editable |
    grep -E '==[0-9.]+((a|b|rc|\.post|\.dev)[0-9]+)*(\+[[:alnum:].]+)?$' >"$pins"
# A bare Python gets the versions that stepring is tested with.
grep -q '^torch==' "$pins" || cp constraints.txt "$pins"
python3 -m pip install --no-cache-dir --constraint "$pins" '.[gateway]' dumb-init
