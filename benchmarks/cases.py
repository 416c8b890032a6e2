"""The command lines that speed.py times.

Each runs in a shell, in the directory of its inputs, and writes into `out/`. `$DEVICE` is the value of `--device`.
"""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from inputs import CORPUS, Dataset


@dataclass(frozen=True)
class Case:
    command: str
    baseline: str | None = None  # the case that its time is divided by
    holds_cloud: bool = False  # its memory grows with the input, so it is left out of the largest ones
    needs_wires: bool = False

    def can_run_on(self, dataset: Dataset) -> bool:
        return not (self.holds_cloud and dataset.is_huge) and (dataset.has_wires or not self.needs_wires)


def format_python(source: str) -> str:
    return f"python -c {shlex.quote(source)}"


def format_pipeline(program: str, *stages: str | dict[str, object]) -> str:
    return f"echo {shlex.quote(json.dumps(stages))} > pipeline.json && {program} pipeline.json"


PREDICT = "lidarseg predict -q --model bundled --device $DEVICE"
LASPY_READ, LASPY_COPY = "laspy read", "laspy read and write"
PLAIN_FUSE = shlex.quote(str(Path(__file__).with_name("plain_fuse.py").resolve()))
OBJECTS = shlex.quote(str(CORPUS / "objects" / "dales_objects.npz"))
CHANNELS = "channels/c1.laz channels/c2.laz channels/c3.laz"
AVX2_ONLY = (
    "ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 NUMBA_CPU_NAME=haswell "
    "NUMBA_CPU_FEATURES=+avx2,+fma NPY_DISABLE_CPU_FEATURES=X86_V4"
)
PDAL_GROUND_STAGES: list[dict[str, object]] = [
    {"type": "filters.assign", "value": "Classification = 0"},
    {"type": "filters.elm"},
    {"type": "filters.smrf", "ignore": "Classification[7:7]"},
]
PDAL_TIN_STAGES: list[dict[str, object]] = [
    {"type": "filters.expression", "expression": "Classification == 2"},
    {"type": "filters.delaunay"},
    {"type": "filters.faceraster", "resolution": 1},
    {"type": "writers.raster", "filename": "out/a.tif", "data_type": "float"},
]
PREDICT_ON_DASK = """
import distributed, lidarseg, os
with distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
    options = {"model": "bundled", "device": os.environ["DEVICE"], "scheduler": cluster.scheduler_address}
    lidarseg.predict("tiles", "out/tiles", **options).raise_first_failure()
"""
PREDICT_ARRAY = """
import os, pdal
from lidarseg.pipeline import arrays
source = pdal.Reader("in.laz").pipeline()
source.execute()
arrays.predict(source, model="bundled", device=os.environ["DEVICE"])
"""
PREDICT_IN_PYTHON = (
    'import lidarseg, os; lidarseg.predict("in.laz", "out/a.laz", model="bundled", device=os.environ["DEVICE"])'
)
SHORT_RECIPE = "echo 'steps = 100' > out/short.toml"

# Inputs that lidarseg itself makes, before the first case that names them.
DERIVED_INPUTS = {
    "classified.laz": f"{PREDICT} in.laz -o classified.laz",
    "fused.laz": f"lidarseg fuse -q {CHANNELS} -o fused.laz",
    "objects.safetensors": f"lidarseg shapes train -q --data {OBJECTS} --epochs 1 -o objects.safetensors",
}

CASES = {
    # Baselines and peers
    "import torch": Case(format_python("import torch")),
    LASPY_READ: Case(format_python('import laspy; laspy.read("in.laz")')),
    LASPY_COPY: Case(format_python('import laspy; laspy.read("in.laz").write("out/a.laz")')),
    "laspy read of two": Case(format_python('import laspy; laspy.read("in.laz"); laspy.read("classified.laz")')),
    "NumPy loadtxt": Case(format_python('import numpy; numpy.loadtxt("table.csv", delimiter=",", skiprows=1)')),
    "plain_fuse.py": Case(f"python {PLAIN_FUSE} {CHANNELS} out/a.laz", holds_cloud=True),
    "PDAL translate": Case("pdal translate in.laz out/a.laz --writers.las.forward=all", LASPY_COPY),
    "PDAL TIN raster": Case(format_pipeline("pdal pipeline", "in.laz", *PDAL_TIN_STAGES), "rasterize dtm", True),
    "PDAL SMRF and TIN raster": Case(
        format_pipeline("pdal pipeline", "in.laz", *PDAL_GROUND_STAGES, *PDAL_TIN_STAGES), "terrain from raw", True
    ),
    # Classifying, through each interface
    "--help": Case("lidarseg --help", "import torch"),
    "predict": Case(f"{PREDICT} in.laz -o out/a.laz", LASPY_COPY),
    "predict, AVX2 only": Case(f"{AVX2_ONLY} {PREDICT} in.laz -o out/a.laz", "predict"),
    "predict --report": Case(f"{PREDICT} in.laz -o out/a.laz --report out/report", "predict"),
    "predict --profile usgs": Case(f"{PREDICT} in.laz -o out/a.laz --profile usgs", "predict"),
    "predict to COPC": Case(f"{PREDICT} in.laz -o out/a.copc.laz", "predict"),
    "predict, directory": Case(f"{PREDICT} tiles -o out/tiles", "predict"),
    "predict, Dask": Case(format_python(PREDICT_ON_DASK), "predict"),
    "predict, pipes": Case(f"cat in.laz | {PREDICT} - -o - > out/a.las", "predict"),
    "predict, pipeline": Case(
        "lidarseg run -q predict in.laz -o out/a.laz --stage.predict.model=bundled --stage.predict.device=$DEVICE",
        "predict",
    ),
    "predict, Python": Case(format_python(PREDICT_IN_PYTHON), "predict"),
    "predict, arrays": Case(format_python(PREDICT_ARRAY), "predict", holds_cloud=True),
    # Products
    "terrain from raw": Case(
        f"{PREDICT} in.laz -o out/a.las && lidarseg rasterize dtm -q out/a.las -o out/a.tif", LASPY_COPY
    ),
    **{
        f"rasterize {product}": Case(f"lidarseg rasterize {product} -q in.laz -o out/a.tif", LASPY_COPY)
        for product in ("dtm", "dsm", "chm", "landcover")
    },
    "rasterize bands": Case("lidarseg rasterize bands -q fused.laz -o out/a.tif", LASPY_COPY),
    "rasterize dtm, directory": Case("lidarseg rasterize dtm -q tiles -o out/tiles", "rasterize dtm"),
    "rasterize dtm, pipeline": Case("lidarseg run -q terrain in.laz -o out/a.tif", "rasterize dtm"),
    "vectorize buildings": Case("lidarseg vectorize buildings -q classified.laz -o out/a.gpkg", LASPY_COPY),
    "vectorize wires": Case("lidarseg vectorize wires -q in.laz -o out/a.gpkg", LASPY_COPY, needs_wires=True),
    "normalize": Case("lidarseg run -q normalize in.laz -o out/a.laz", LASPY_COPY),
    # The other commands
    "fuse": Case(f"lidarseg fuse -q {CHANNELS} -o out/a.laz", "plain_fuse.py"),
    "label": Case("lidarseg label -q in.laz -o out/a.laz --layer layer.geojson", LASPY_COPY),
    "audit": Case("lidarseg audit -q in.laz --report out/report --device $DEVICE", "predict"),
    "evaluate": Case("lidarseg evaluate -q classified.laz --truth in.laz", "laspy read of two"),
    "evaluate --report": Case("lidarseg evaluate -q classified.laz --truth in.laz --report out/report", "evaluate"),
    "info": Case("lidarseg info -q in.laz", LASPY_READ),
    "info, table": Case("lidarseg info -q table.csv", "NumPy loadtxt"),
    "run reproject": Case(
        "lidarseg run -q reproject in.laz -o out/a.laz"
        " --stage.reproject.in_srs=EPSG:2154 --stage.reproject.out_srs=EPSG:32631",
        "PDAL translate",
    ),
    "blocks": Case("lidarseg blocks -q in.laz -o out/a.laz --model bundled", LASPY_COPY),
    "explain": Case("lidarseg explain -q in.laz -o out/a.laz --model bundled --device $DEVICE", "predict"),
    "train, 100 steps": Case(
        f"{SHORT_RECIPE} && lidarseg train -q --data in.laz --classes basic --epochs 1 --config out/short.toml"
        " --device $DEVICE -o out/a.safetensors"
    ),
    # These do not depend on the dataset.
    "simulate": Case("lidarseg simulate -q -o out/raw"),
    "shapes train, 1 epoch": Case(
        f"lidarseg shapes train -q --data {OBJECTS} --epochs 1 --device $DEVICE -o out/a.safetensors"
    ),
    "shapes evaluate": Case(
        f"lidarseg shapes evaluate -q --data {OBJECTS} --model objects.safetensors --device $DEVICE"
    ),
    "shapes predict": Case(
        f"lidarseg shapes predict -q {OBJECTS} --model objects.safetensors --device $DEVICE -o out/a.csv"
    ),
}
