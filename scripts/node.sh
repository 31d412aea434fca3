#!/usr/bin/env bash
# Trains on this node of a hostfile, without ssh. Run the same command on each node.
#
#   scripts/node.sh HOSTFILE CONFIG [arguments of ds-train train]
set -euo pipefail

exec "$(dirname "$0")/local.sh" --no-ssh --hostfile "$@"
