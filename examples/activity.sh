#!/bin/sh
# Activities from body-worn sensors. Each person is a site, and the first is the unlabelled target.
# DATA holds p1.npz to p6.npz, each with x of (windows, channels, steps) and the labels y.
#
#   sh examples/activity.sh DATA OUT [--set KEY=VALUE ...]
set -eu
data=$1 out=$2
shift 2

secure-fed init --target "$data/p1.npz" --out "$out/study.toml" \
    --site "$data/p2.npz" --site "$data/p3.npz" --site "$data/p4.npz" \
    --site "$data/p5.npz" --site "$data/p6.npz"
secure-fed simulate "$out/study.toml" --out "$out/run" "$@"
secure-fed predict "$out/run" "$data/p1.npz" --out "$out/predictions.csv"
