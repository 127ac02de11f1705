#!/usr/bin/env bash
# All that a consortium sets up once: each party's folder, with its identity, settings and made-up
# data. It also writes three studies for the analyst.
# Usage: prepare.sh OUT [COORDINATOR]     COORDINATOR is the address that the nodes dial.
set -euo pipefail

out=${1:?usage: prepare.sh OUT [COORDINATOR]}
address=${2:-127.0.0.1:8443}
command -v secure-fed > /dev/null || { echo "error: secure-fed is not on PATH; install it" >&2; exit 2; }
if [[ -e $out && -n $(ls -A "$out") ]]; then
    echo "error: $out is not empty; give a new folder" >&2
    exit 2
fi
mkdir -p "$out"
cd "$out"
sites=(north south east)

made_up_patients() { # seed
    awk -v seed="$1" 'BEGIN {
        srand(seed); print "age,pressure,smoker,ill"
        for (row = 0; row < 800; row++) {
            age = 30 + 3 * seed + 40 * rand(); pressure = 100 + 70 * rand(); smoker = rand() < 0.3
            risk = (age - 58) / 12 + (pressure - 135) / 25 + smoker + 5 * (rand() - 0.5)
            printf "%d,%d,%s,%s\n", age, pressure, (smoker ? "yes" : "no"), (risk > 0 ? "yes" : "no")
        }
    }'
}

# Each party makes its own identity. The coordinator pins the cards, and sends everyone the file.
for party in coordinator analyst "${sites[@]}"; do
    secure-fed identity "$party" --out "$party/identity" > /dev/null
done
secure-fed consortium consortium.toml --name "Example heart consortium" \
    coordinator/identity/*.card {north,south,east}/identity/*.card --analyst analyst/identity/*.card
for party in coordinator analyst "${sites[@]}"; do
    cp consortium.toml "$party/"
done
rm consortium.toml

# In a container, each service listens on the container's own addresses.
host=127.0.0.1 port=0 console=0
[[ $address == 127.0.0.1:* ]] || host=0.0.0.0 port=${address##*:} console=8440
printf 'listen = "%s:%s"\nconsole = "%s:%s"\n' $host "$port" $host $console > coordinator/serve.toml

seed=0
for site in "${sites[@]}"; do
    made_up_patients $((seed += 1)) > "$site/patients.csv"
    secure-fed budget --identity "$site/identity" cardiology --epsilon 12 > /dev/null
    cat > "$site/node.toml" << NODE
coordinator = "$address"
console = "$host:$console"

[datasets.cardiology]
path = "patients.csv"

[[rules]]
name = "small studies"
datasets = ["cardiology"]
max_epsilon = 2
NODE
done

study() { # purpose, method, epsilon
    cat << STUDY
format = 2
purpose = "$1"
method = "$2"

[sites]
north = { rows = 800, data = "cardiology" }
south = { rows = 800, data = "cardiology" }
east = { rows = 800, data = "cardiology" }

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
epsilon = $3
STUDY
}
study "Describe the patients of the three hospitals." statistics 3 > analyst/first.toml
study "Predict heart disease from age, blood pressure and smoking." fedsgd 2 > analyst/second.toml
study "Estimate how much smoking raises the odds of heart disease." glm 4 > analyst/third.toml
