#!/usr/bin/env bash
# Publishes a result that was withheld until its ledger entry was pushed: publish.sh PENDING OUTPUT
# PENDING holds `card/` and `log` from `ganaudit evaluate`, and optionally a job `summary`.
set -euo pipefail

pending=$1
output=$2

mkdir -p -- "$output"
if compgen -G "$output/card.*" >/dev/null; then # stale cards must not be uploaded as this job's
  mv -- "$output"/card.* "$(mktemp -d "$output/previous.XXXXXX")"
fi
if [ -d "$pending/card" ]; then
  find "$pending/card" -maxdepth 1 -name 'card.*' -exec cp -- {} "$output" \;
fi
log=$(cat -- "$pending/log")
printf '%s\n' "${log//"$pending/card"/$output}"
if [ -f "$pending/summary" ] && [ -n "${GITHUB_STEP_SUMMARY:-}" ]; then
  cat -- "$pending/summary" >>"$GITHUB_STEP_SUMMARY"
fi
