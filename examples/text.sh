#!/bin/sh
# Learn from three sites' texts under differential privacy, and label the target's.
#
#   sh examples/text.sh SITE SITE SITE TARGET TEXT_COLUMN LABEL_COLUMN OUT [OPTION OF init ...]
set -eu
a=$1 b=$2 c=$3 target=$4 text=$5 label=$6 out=$7
shift 7

secure-fed init --site "$a" --site "$b" --site "$c" --target "$target" \
    --text "$text" --label "$label" --epsilon 3 --out "$out/study.toml" "$@"
secure-fed simulate "$out/study.toml" --out "$out/run"
secure-fed predict "$out/run" "$target" --out "$out/predictions.csv"
