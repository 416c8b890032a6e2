#!/bin/sh
# lidarseg among PDAL's stages, and the rasters of a classified cloud. It writes into the current directory.
set -eu

lidarseg simulate -o tiles --scanner single --areas 1 --size "${SIZE:-100}"

cat > chain.json <<'JSON'
[
  "tiles/area01.laz",
  {"type": "filters.decimation", "step": 1},
  {"type": "filters.lidarseg.predict", "model": "bundled", "tag": "classified"},
  {"filename": "classified.copc.laz", "type": "writers.copc"},
  {"type": "filters.expression", "expression": "Classification == 2 && confidence >= 50", "inputs": "classified"},
  "ground.laz"
]
JSON
lidarseg run chain.json --filters.decimation.step=2

lidarseg run terrain classified.copc.laz -o terrain.tif
lidarseg run canopy classified.copc.laz -o canopy.tif
lidarseg run landcover classified.copc.laz -o landcover.tif --stage.output.resolution=0.5

# Through a pipe. PDAL must be allowed to buffer all of standard input, since it seeks in it.
lidarseg predict tiles/area01.laz -o - --model bundled |
  pdal translate '/vsistdin?buffer_limit=-1' classified.ply --reader las
