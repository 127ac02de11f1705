#!/usr/bin/env bash
# All that comes before a run: each party's folder, with its identity, made-up data and the study.
# Usage: prepare.sh OUT
set -euo pipefail

out=${1:?usage: prepare.sh OUT}
command -v secure-fed > /dev/null || { echo "error: secure-fed is not on PATH; install it" >&2; exit 2; }
if [[ -e $out && -n $(ls -A "$out") ]]; then
    echo "error: $out is not empty; give a new folder" >&2
    exit 2
fi
mkdir -p "$out"
cd "$out"
sites=(north south east west)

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
format = 2
purpose = "Find the patients at risk, for a clinic that has no labelled records yet."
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

[privacy]
epsilon = 8  # `secure-fed sweep` shows what each choice costs

[deployment]
join_seconds = 300
STUDY
secure-fed enroll coordinator/study.toml ./*/identity/*.card | tee coordinator/enrolment.txt
secure-fed plan coordinator/study.toml --html plan.html

# A real site reads plan.html, confirms the fingerprints, and only then approves the digest.
for site in "${sites[@]}"; do
    cp coordinator/study.toml "$site/"
    sed -n 's/^Study digest: //p' coordinator/enrolment.txt > "$site/approved.txt"
done
