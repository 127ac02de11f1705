#!/bin/sh
# From four hospitals' files to Table 1, hazard ratios and the audit page.
#
#   sh examples/clinical/study.sh OUT
set -eu
here=$(dirname "$0") out=$1

mkdir "$out"
python "$here/hospitals.py" "$out"
cp "$here/study.toml" "$out"
cd "$out"

secure-fed simulate study.toml --out table-1
secure-fed plan study.toml --set method=cox
secure-fed simulate study.toml --set method=cox --out hazards
secure-fed audit hazards --html audit.html
