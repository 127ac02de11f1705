#!/usr/bin/env bash
# A whole deployment on this machine: a coordinator and four sites, each its own process.
# Usage: local.sh OUT     Each party's folder is left under OUT.
set -euo pipefail

out=${1:?usage: local.sh OUT}
"$(dirname "$0")/prepare.sh" "$out"
cd "$out"
sites=(north south east west)
export OMP_NUM_THREADS=1 # five processes share this machine's cores
trap 'kill $(jobs -p) 2> /dev/null || true' EXIT

# Port 0 takes any free port; the log says which.
: > coordinator/log.txt
secure-fed coordinator coordinator/study.toml --identity coordinator/identity \
    --listen 127.0.0.1:0 --out coordinator/run 2> >(tee -a coordinator/log.txt >&2) &
parties=($!)
until address=$(grep -o '127\.0\.0\.1:[0-9]*' coordinator/log.txt); do
    kill -0 "${parties[0]}"
    sleep 0.2
done
secure-fed status coordinator/run

for site in "${sites[@]}"; do
    secure-fed site "$site/study.toml" --identity "$site/identity" --data "$site/data.csv" \
        --coordinator "$address" --approve "$(< "$site/approved.txt")" --out "$site/run" \
        > "$site/log.txt" 2>&1 &
    parties+=($!)
done

for party in "${parties[@]}"; do
    wait "$party" || { echo "error: a party failed; see $out/*/log.txt" >&2; exit 1; }
done
for party in coordinator "${sites[@]}"; do
    echo
    secure-fed status "$party/run"
    echo "Report     $out/$party/run/report.html"
done
echo
echo "The model is $out/coordinator/run/model.safetensors, and each site has a copy and its ledger."
