#!/bin/sh
# The Titan workflow on a simulated survey: six land-cover classes from 45 sample polygons and no labeled point.
# It writes into the current directory.
set -eu

lidarseg simulate -o raw --areas 4 --size "${SIZE:-150}" --layers layers

lidarseg fuse raw -o titan
lidarseg label titan --layer layers/samples.gpkg --classes titan -o labeled
lidarseg train --data labeled --classes titan --from bundled --minutes "${MINUTES:-1.5}"
lidarseg predict titan -o classified

# A simulated cloud has its true classes, which `label` discarded.
lidarseg evaluate classified --truth titan --report report
