#!/usr/bin/env bash
# A whole deployment on this machine: a coordinator and four sites, each its own process.
# Usage: local.sh OUT     Each party's folder is left under OUT.
set -euo pipefail

out=${1:?usage: local.sh OUT}
command -v secure-fed > /dev/null || { echo "error: secure-fed is not on PATH; install it" >&2; exit 2; }
if [[ -e $out && -n $(ls -A "$out") ]]; then
    echo "error: $out is not empty; give a new folder" >&2
    exit 2
fi
mkdir -p "$out"
cd "$out"
sites=(north south east west)
export OMP_NUM_THREADS=1 # five processes share this machine's cores
trap 'kill $(jobs -p) 2> /dev/null || true' EXIT

made_up_patients() { # seed
    awk -v seed="$1" 'BEGIN {
        srand(seed); print "age,pressure,smoker,ill"
        for (row = 0; row < 200; row++) {
            age = 30 + 3 * seed + 40 * rand(); pressure = 100 + 70 * rand(); smoker = rand() < 0.3
            risk = (age - 58) / 8 + (pressure - 135) / 15 + smoker + 3 * (rand() - 0.5)
            printf "%d,%d,%s,%s\n", age, pressure, (smoker ? "yes" : "no"), (risk > 0 ? "yes" : "no")
        }
    }'
}

# Each party makes its own identity, and has its own data.
seed=0
for party in coordinator "${sites[@]}"; do
    secure-fed identity "$party" --out "$party/identity"
    made_up_patients $((seed += 1)) > "$party/data.csv"
done

# The study is written from public knowledge, with no data at hand.
cat > coordinator/study.toml << 'STUDY'
method = "gala"
rounds = 5

[sites]
north.rows = 200
south.rows = 200
east.rows = 200
west.rows = 200

[target]
path = "data.csv"

[data]
kind = "table"
label = "ill"
classes = ["no", "yes"]
reviewed = true

[data.columns]
age = { range = [18, 100] }
pressure = { range = [80, 200] }
smoker = { categories = ["no", "yes"] }

[deployment]
join_seconds = 300
STUDY
secure-fed enroll coordinator/study.toml ./*/identity/*.card | tee coordinator/enrolment.txt
digest=$(sed -n 's/^Study digest: //p' coordinator/enrolment.txt)

# Port 0 takes any free port; the log says which.
: > coordinator/log.txt
secure-fed coordinator coordinator/study.toml --identity coordinator/identity \
    --listen 127.0.0.1:0 --out coordinator/run 2> >(tee -a coordinator/log.txt >&2) &
parties=($!)
until address=$(grep -o '127\.0\.0\.1:[0-9]*' coordinator/log.txt); do
    kill -0 "${parties[0]}"
    sleep 0.2
done

for site in "${sites[@]}"; do
    cp coordinator/study.toml "$site/"
    secure-fed site "$site/study.toml" --identity "$site/identity" --data "$site/data.csv" \
        --coordinator "$address" --approve "$digest" --out "$site/run" > "$site/log.txt" 2>&1 &
    parties+=($!)
done

for party in "${parties[@]}"; do
    wait "$party" || { echo "error: a party failed; see $out/*/log.txt" >&2; exit 1; }
done
echo "The model is $out/coordinator/run/model.safetensors, and each site has a copy and its ledger."
