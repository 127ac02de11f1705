#!/bin/sh
# From four hospitals' raw exports to a paper's tables and figures, under one approval.
#
#   sh examples/clinical/study.sh OUT
set -eu
here=$(dirname "$0") out=$1

mkdir "$out"
python "$here/hospitals.py" "$out"
cp "$here/study.toml" "$out"
cd "$out"

secure-fed plan study.toml --html approval.html
secure-fed simulate study.toml --out run
secure-fed audit run --html audit.html
