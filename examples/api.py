"""The Python API, on files and on python-pdal's arrays. It writes into the current directory."""

import os

import numpy as np

import lidarseg
from lidarseg.io.pdal import load
from lidarseg.pipeline import arrays
from lidarseg.pipeline.run import run

lidarseg.simulate("tiles", scanner="single", areas=1, size=float(os.environ.get("SIZE", 100)))

# Files: one function for each command.
lidarseg.predict("tiles/area01.laz", "classified.laz", model="bundled")
scores = lidarseg.evaluate("classified.laz", "tiles/area01.laz", classes="basic").as_dict()
print(f"Overall accuracy on simulated data: {scores['oa']:.1%}")
run("terrain", "classified.laz", "terrain.tif", overrides={"stage.output.resolution": 2})

# Arrays. `load()` is `import pdal`, and also finds PROJ's data in an environment that is not activated.
source = load().Reader("tiles/area01.laz").pipeline()
source.execute()
points = arrays.predict(source, model="bundled")
points = arrays.normalize(points, srs=source.srswkt2)
print(f"Highest point above the terrain: {np.max(points['HeightAboveGround']):.1f} m")
