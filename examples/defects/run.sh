#!/bin/sh
# Runs the whole workflow, from generating data to the gate, in directory $1. Existing data, keys
# and finished seeds are reused. Exits with 0 for any verdict.
set -eu
example=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:-build/example}"
cd "${1:-build/example}"

run_step() {
  printf '\n$ %s\n' "$*"
  "$@"
}

# ganaudit's 1 (fail) and 3 (inconclusive) are results. A release job would stop at the gate's.
is_verdict() { [ "$1" = 1 ] || [ "$1" = 3 ]; }

if [ ! -e ganaudit.toml ]; then
  cp "$example/model.py" .
  run_step ganaudit init
  cat "$example/settings.toml" >>ganaudit.toml
fi
if [ ! -e splits ]; then
  run_step python "$example/draw.py" tiles
  run_step ganaudit split tiles --audit-size 0
fi
[ -e audit.pem ] || openssl genpkey -algorithm ed25519 -out audit.pem
openssl pkey -in audit.pem -pubout -out audit.pub
run_step ganaudit lock

for seed in 0 1 2 3 4; do
  [ -e "runs/seed$seed/step_2000.safetensors" ] ||
    run_step python "$example/train.py" splits "runs/seed$seed" --seed "$seed"
done
run_step ganaudit track runs/seed0
run_step ganaudit diagnose runs/seed0

# Every seed is audited at the step that track recommends, the last word of its suggested command.
best=$(python -c 'import json, sys; print(json.load(sys.stdin)["command"].split()[-1])' \
  <ganaudit-track/runs/seed0/track.json)
run_step ganaudit evaluate runs --snapshot "$best" || is_verdict $?
run_step ganaudit gate ganaudit-card --lock ganaudit.lock --key audit.pub \
  --checkpoint "runs/seed0/step_$best.safetensors" || is_verdict $?

# Repeat the audit through the service. A team needs only its checkpoints, a token and the public key.
port=${PORT:-8765}
printf '\n$ ganaudit serve --port %s &\n' "$port"
(umask 077 && exec ganaudit serve --port "$port" >serve.log 2>&1) &
server=$!
trap 'kill "$server"' EXIT
until curl -fs "http://127.0.0.1:$port/api/health" >/dev/null; do
  kill -0 "$server" || { cat serve.log && exit 2; }
  sleep 1
done
GANAUDIT_TOKEN=$(ganaudit token new team)
export GANAUDIT_TOKEN
mkdir -p team
cp -R runs audit.pub team
cd team
run_step ganaudit evaluate runs --snapshot "$best" --server "http://127.0.0.1:$port" || is_verdict $?
run_step ganaudit gate ganaudit-card --policy augmentation --key audit.pub \
  --checkpoint "runs/seed0/step_$best.safetensors" || is_verdict $?
