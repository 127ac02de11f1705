#!/bin/sh
# Three hospitals' tables train a model for a fourth, which needs no labels, at ε = 3.
#
#   sh examples/hospitals.sh a.csv b.xlsx c.parquet new.csv LABEL OUT
set -eu
a=$1 b=$2 c=$3 target=$4 label=$5 out=$6

secure-fed init --site "$a" --site "$b" --site "$c" --target "$target" --label "$label" \
    --out "$out/study.toml"
secure-fed simulate "$out/study.toml" --out "$out/run" --set privacy.epsilon=3
secure-fed predict "$out/run" "$target" --out "$out/predictions.csv"
