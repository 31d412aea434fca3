#!/usr/bin/env bash
# Trains on all nodes of a hostfile, which it starts through pdsh and ssh.
#
#   scripts/hostfile.sh HOSTFILE CONFIG [arguments of ds-train train]
set -euo pipefail

exec "$(dirname "$0")/local.sh" --hostfile "$@"
