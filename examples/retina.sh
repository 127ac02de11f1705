#!/bin/sh
# Vessels in retinal photographs. Each site's folder has images/ and masks/, matched by stem.
# The target needs only images; if it has masks too, the report scores the model on them.
#
#   sh examples/retina.sh SITE SITE SITE TARGET OUT [--set KEY=VALUE ...]
set -eu
a=$1 b=$2 c=$3 target=$4 out=$5
shift 5

secure-fed init --task segmentation --site "$a" --site "$b" --site "$c" --target "$target" \
  --out "$out/study.toml"
secure-fed simulate "$out/study.toml" --out "$out/run" "$@"
secure-fed predict "$out/run" "$target" --out "$out/masks"
