#!/bin/sh
# Train the bundled model into the current directory: train.sh TRAINING_TILE_DIRECTORY [OPTIONS OF TRAIN]
# It starts from an earlier bundled model in this repository's history, which the recipe of that commit wrote.
set -eu
recipe=$(dirname "$0")
tiles=$1
shift
git -C "$recipe" show e518e59:lidarseg/bundled.safetensors > start.safetensors
python "$recipe/relabel.py" "$tiles" relabeled
lidarseg simulate -o simulated --scanner single --areas 12 --size 200 --overwrite
lidarseg train --data relabeled --data simulated --config "$recipe/train.toml" --from start.safetensors \
    -o bundled.safetensors "$@"
