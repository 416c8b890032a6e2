#!/bin/sh
# A directory of tiles: classify them as one survey, resume, and score the result. It writes into the current directory.
set -eu

lidarseg simulate -o tiles --scanner single --areas 3 --size "${SIZE:-100}"
lidarseg predict tiles -o classified --model bundled

# After an interruption, only the missing outputs are written again.
rm classified/area02.laz
lidarseg predict tiles -o classified --model bundled --resume

lidarseg evaluate classified --truth tiles --classes basic
