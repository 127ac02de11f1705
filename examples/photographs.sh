#!/bin/sh
# Image folders on a pretrained ResNet-18. Each site has a folder for each class.
#
#   sh examples/photographs.sh SITE SITE SITE TARGET OUT [--set KEY=VALUE ...]
set -eu
a=$1 b=$2 c=$3 target=$4 out=$5
shift 5

secure-fed init --site "$a" --site "$b" --site "$c" --target "$target" --out "$out/study.toml"
secure-fed simulate "$out/study.toml" --out "$out/run" --set model.name=resnet18 --set rounds=8 "$@"
secure-fed predict "$out/run" "$target" --out "$out/predictions.csv"
