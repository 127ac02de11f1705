#!/usr/bin/env bash
# Train with a real SuperLink and three SuperNodes on 127.0.0.1, and compare with plain FedAvg.
set -euo pipefail

if [ $# -ne 1 ] || [ -n "$(ls -A "$1" 2>/dev/null)" ]; then
    echo "usage: $0 OUT, where OUT is a new or empty folder" >&2
    exit 2
fi
mkdir -p "$1"
out=$(cd "$1" && pwd)
here=$(cd "$(dirname "$0")" && pwd)
nodes=3

unset PYTHONPATH
"${PYTHON:-python3}" -m venv "$out/venv"
export PATH="$out/venv/bin:$PATH"
pip install --quiet --disable-pip-version-check "$here/../../light[flower]"

export FLWR_HOME="$out/flwr" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 no_proxy=127.0.0.1 NO_PROXY=127.0.0.1
python "$here/make_keys.py" "$out" $nodes
read -ra ports < <(python -c "
import socket
held = [socket.create_server(('127.0.0.1', 0)) for _ in range($nodes + 1)]
print(*(each.getsockname()[1] for each in held))")
link="127.0.0.1:${ports[$nodes]}"
mkdir "$FLWR_HOME"
printf '[superlink.example]\naddress = "%s"\ninsecure = true\n' "$link" > "$FLWR_HOME/config.toml"

# Each service gets a process group of its own, so that its children stop with it.
set -m
groups=()
stop() {
    for group in "${groups[@]}"; do kill -TERM -- "-$group" 2>/dev/null || true; done
    wait
}
trap stop EXIT

flower-superlink --insecure --host 127.0.0.1 --port "${ports[$nodes]}" \
    > "$out/superlink.log" 2>&1 < /dev/null &
groups+=($!)
until (: > "/dev/tcp/${link/://}") 2>/dev/null; do
    kill -0 "${groups[0]}" 2>/dev/null || { echo "see $out/superlink.log" >&2; exit 1; }
    sleep 0.5
done
for ((n = 0; n < nodes; n++)); do
    flower-supernode --insecure --superlink "$link" --host 127.0.0.1 --port "${ports[$n]}" \
        --node-config "partition-id=$n secure-fed=\"$out/client$n\"" \
        > "$out/supernode$n.log" 2>&1 < /dev/null &
    groups+=($!)
done
set +m

# The SuperLink is named, since a bare `flwr run` would start the simulator.
flwr run "$here/app" example --stream --run-config "out=\"$out\"" | tee "$out/run.log"
PYTHONPATH="$here/app" python -B "$here/compare.py" "$out" $nodes
