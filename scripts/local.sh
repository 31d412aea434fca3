#!/usr/bin/env bash
# Trains on this machine, with one rank per GPU. A crashed job goes on from its last checkpoint.
#
#   scripts/local.sh CONFIG [arguments of ds-train train]
set -euo pipefail
PATH=$PATH:$(cd "$(dirname "$0")/.." && pwd)/.venv/bin

exec ds-train train --restarts 3 "$@"
