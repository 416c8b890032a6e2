"""Measure fine-tuning from the bundled model. Every training run gets the same budget.

\b
Cases on simulated Titan areas, scored on further areas in the six classes:
  full         Every point is labelled.
  polygons     45 polygons of 4 m for road, grass and soil.
  centerlines  Road center lines and building footprints, with only the polygons of grass and soil.
  raster       A land-cover raster of 1 m.
  gain         The model of `full`, on those areas with one band at a time scaled by 0.4 and 2.5.

\b
Cases on real tiles from --tiles, scored in ground, vegetation and building:
  retention    Train on the west half of stbarth_1. Score its east half, fr_dordogne_1, and wires in nl_corridor_3.
  layers       Train on the west half of --town, once with its point labels and once with footprints and tree
               polygons derived from them. Score its east half.

\b
Examples:
  python benchmarks/finetuning.py --tiles tiles/ --minutes 2
  python benchmarks/finetuning.py full polygons --steps 400
"""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import laspy
import numpy as np
import pyogrio.raw
import rasterio.features
import shapely
from rasterio.transform import Affine
from scipy import ndimage

import lidarseg
from lidarseg.cli.options import PATH
from lidarseg.schema.features import FUSED_FIELDS

ClassCodes = Mapping[str, Sequence[int]]

TITAN_CLASSES = {"Road": [11], "Building": [6], "Grass": [3], "Tree": [5], "Soil": [2], "Powerline": [14]}
TRUE_TOWN_CLASSES = {"Ground": [2], "Vegetation": [4, 5], "Building": [6]}  # producers disagree about code 3
PREDICTED_TOWN_CLASSES = {"Ground": [2], "Vegetation": [3, 4, 5], "Building": [6]}
WIRE_CODES = [13, 14]
CORRIDOR_PASTED_CODES = [5, 26]  # trees and cranes that the publisher of nl_corridor added
TEST_AREA_COUNT = 2
ROAD_BUFFER_METERS = 2.5
BAND_GAINS = (0.4, 2.5)
POLYGON_PIXEL_METERS = 0.5
MIN_POLYGON_AREA_M2 = 4.0
EPOCH_COUNT = 2  # that --steps is divided into


@dataclass
class Benchmark:
    """Data and models are cached in `work`, the models by their budget."""

    work: Path
    tiles: Path | None
    town: str
    area_count: int
    area_size: float
    options: dict[str, Any]  # of `train`

    @cached_property
    def simulation(self) -> Path:
        """The directory with the fused areas in train/ and test/, and the training areas' layers in layers/."""
        directory = self.work / f"simulated-{self.area_count}x{self.area_size:g}"
        if not (directory / "test").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            lidarseg.simulate(
                directory / "raw", areas=self.area_count, size=self.area_size, layers=directory / "layers"
            )
            lidarseg.fuse(directory / "raw", directory / "train")
            lidarseg.simulate(directory / "raw-test", areas=TEST_AREA_COUNT, size=self.area_size, seed=1)
            lidarseg.fuse(directory / "raw-test", directory / "test")
        return directory

    def find_tile(self, name: str) -> Path:
        if not self.tiles:
            raise click.UsageError("the cases on real tiles need --tiles")
        return self.tiles / f"{name}.laz"

    def train_model(self, name: str, data: Path, **options: Any) -> Path:
        budget = "-".join(f"{key}{value}" for key, value in self.options.items() if key != "config")
        model = self.work / f"{name}-{budget}.safetensors"
        if not model.exists():
            start_seconds = time.process_time()
            result = lidarseg.train(data, model, start="bundled", overwrite=True, **self.options, **options)
            step_count = sum(epoch["steps"] for epoch in result.history)
            click.echo(
                f"{name}: {step_count} steps in {time.process_time() - start_seconds:.0f} CPU seconds, "
                f"validation mIoU {result.validation['miou']:.1%}",
                err=True,
            )
        return model

    def train_titan_model(self, name: str, layers: Sequence[Any] = ()) -> Path:
        """Train on the simulated areas, with the labels of `layers` in place of their own if there are any."""
        data, name = self.simulation / "train", f"{self.simulation.name}-{name}"
        if layers:
            lidarseg.label(data, self.work / name, layer=list(layers), classes="titan", overwrite=True)
            data = self.work / name
        return self.train_model(name, data, classes="titan")

    def predict_codes(self, paths: Sequence[Path], model: Path | str) -> tuple[np.ndarray, np.ndarray]:
        """Return the true and the predicted codes of all points in `paths`, each of which is predicted alone."""
        output = self.work / "predicted.las"
        true_codes, predicted_codes = [], []
        for path in paths:
            lidarseg.predict(path, output, model=model, overwrite=True)
            true_codes.append(np.array(laspy.read(path).classification))
            predicted_codes.append(np.array(laspy.read(output).classification))
        return np.concatenate(true_codes), np.concatenate(predicted_codes)

    def score_titan(self, model: Path, directory: Path | None = None) -> str:
        paths = sorted((directory or self.simulation / "test").glob("*.la[sz]"))
        return format_class_scores(*self.predict_codes(paths, model), TITAN_CLASSES, TITAN_CLASSES)

    def score_town(self, path: Path, model: Path | str) -> str:
        return format_class_scores(*self.predict_codes([path], model), TRUE_TOWN_CLASSES, PREDICTED_TOWN_CLASSES)

    def split_tile(self, name: str) -> tuple[Path, Path]:
        """Write the west and the east half of a real tile."""
        las = laspy.read(self.find_tile(name))
        is_west = np.array(las.x) < (las.header.x_min + las.header.x_max) / 2
        paths = self.work / f"{name}-west.las", self.work / f"{name}-east.las"
        for path, mask in zip(paths, (is_west, ~is_west)):
            las[mask].write(path)
        return paths


def compute_iou(is_true: np.ndarray, is_predicted: np.ndarray) -> float:
    return 100 * float((is_true & is_predicted).sum() / (is_true | is_predicted).sum())


def format_class_scores(
    true_codes: np.ndarray, predicted_codes: np.ndarray, true_classes: ClassCodes, predicted_classes: ClassCodes
) -> str:
    """Return the mIoU and each class's IoU in percent, over the points whose true code is in `true_classes`."""
    is_scored = np.isin(true_codes, np.concatenate(list(true_classes.values())))
    true_codes, predicted_codes = true_codes[is_scored], predicted_codes[is_scored]
    ious = {
        name: compute_iou(np.isin(true_codes, codes), np.isin(predicted_codes, predicted_classes[name]))
        for name, codes in true_classes.items()
        if np.isin(true_codes, codes).any()
    }
    class_scores = ", ".join(f"{name} {iou:.1f}" for name, iou in ious.items())
    return f"mIoU {np.mean(list(ious.values())):.1f} ({class_scores})"


def write_class_polygons(las: laspy.LasData, codes: Sequence[int], path: Path) -> None:
    """Write the outlines of the pixels that hold points of `codes`, with gaps closed, as a GeoPackage."""
    xy = las.xyz[np.isin(las.classification, codes), :2]
    origin = xy.min(axis=0) - 2 * POLYGON_PIXEL_METERS
    columns, rows = ((xy - origin) // POLYGON_PIXEL_METERS).astype(int).T
    is_covered = np.zeros((rows.max() + 3, columns.max() + 3), bool)
    is_covered[rows, columns] = True
    is_covered = ndimage.binary_closing(is_covered, np.ones((3, 3)))
    transform = Affine.translation(*origin) * Affine.scale(POLYGON_PIXEL_METERS)
    outlines = rasterio.features.shapes(is_covered.astype(np.uint8), is_covered, transform=transform)
    polygons = np.array([shapely.geometry.shape(outline) for outline, _ in outlines])
    geometries = shapely.to_wkb(polygons[shapely.area(polygons) >= MIN_POLYGON_AREA_M2])
    crs = las.header.parse_crs()
    path.unlink(missing_ok=True)
    pyogrio.raw.write(path, geometries, [], [], geometry_type="Polygon", crs=crs and crs.to_wkt())


def measure_full(benchmark: Benchmark) -> dict[str, str]:
    return {"All points labelled (simulated)": benchmark.score_titan(benchmark.train_titan_model("full"))}


def measure_polygons(benchmark: Benchmark) -> dict[str, str]:
    model = benchmark.train_titan_model("polygons", [benchmark.simulation / "layers" / "samples.gpkg"])
    return {"45 polygons (simulated)": benchmark.score_titan(model)}


def measure_centerlines(benchmark: Benchmark) -> dict[str, str]:
    directory, samples = benchmark.simulation / "layers", benchmark.work / "grass-and-soil.gpkg"
    layer, _, geometries, columns = pyogrio.raw.read(directory / "samples.gpkg", where="class <> 'Road'")
    samples.unlink(missing_ok=True)
    pyogrio.raw.write(samples, geometries, columns, layer["fields"], geometry_type="Polygon", crs=layer["crs"])
    centerlines = lidarseg.LabelLayer(directory / "centerlines.gpkg", buffer=ROAD_BUFFER_METERS)
    model = benchmark.train_titan_model("centerlines", [samples, centerlines, directory / "footprints.gpkg"])
    return {"Center lines and footprints (simulated)": benchmark.score_titan(model)}


def measure_raster(benchmark: Benchmark) -> dict[str, str]:
    model = benchmark.train_titan_model("raster", [benchmark.simulation / "layers" / "landcover.tif"])
    return {"Raster of 1 m (simulated)": benchmark.score_titan(model)}


def measure_gain(benchmark: Benchmark) -> dict[str, str]:
    model, directory = benchmark.train_titan_model("full"), benchmark.work / "scaled"
    directory.mkdir(exist_ok=True)
    rows = {}
    for field in FUSED_FIELDS:
        for gain in BAND_GAINS:
            for path in (benchmark.simulation / "test").glob("*.laz"):
                las = laspy.read(path)
                las[field] = np.where(las[field] > 0, las[field] * gain, las[field])  # no-data is negative
                las.write(directory / f"{path.stem}.las")
            rows[f"{field} times {gain} (simulated)"] = benchmark.score_titan(model, directory)
    return rows


def measure_retention(benchmark: Benchmark) -> dict[str, str]:
    west, east = benchmark.split_tile("stbarth_1")
    corridor = benchmark.work / "nl_corridor_3.las"
    las = laspy.read(benchmark.find_tile("nl_corridor_3"))
    las[~np.isin(las.classification, CORRIDOR_PASTED_CODES)].write(corridor)
    models: dict[str, Path | str] = {
        "bundled": "bundled",
        "fine-tuned": benchmark.train_model("stbarth", west),
    }
    rows = {}
    for name, model in models.items():
        rows[f"stbarth_1 east, {name}"] = benchmark.score_town(east, model)
        rows[f"fr_dordogne_1, {name}"] = benchmark.score_town(benchmark.find_tile("fr_dordogne_1"), model)
        true_codes, predicted_codes = benchmark.predict_codes([corridor], model)
        wire_iou = compute_iou(np.isin(true_codes, WIRE_CODES), np.isin(predicted_codes, WIRE_CODES))
        rows[f"nl_corridor_3, {name}"] = f"wire IoU {wire_iou:.1f}"
    return dict(sorted(rows.items()))


def measure_layers(benchmark: Benchmark) -> dict[str, str]:
    town = benchmark.town
    west, east = benchmark.split_tile(town)
    las, layers = laspy.read(west), []
    for name in ("Building", "Vegetation"):
        path, codes = benchmark.work / f"{town}-{name.lower()}.gpkg", TRUE_TOWN_CLASSES[name]
        write_class_polygons(las, codes, path)
        layers.append(lidarseg.LabelLayer(path, class_code=codes[-1]))
    labeled = benchmark.work / f"{town}-labeled.las"
    lidarseg.label(west, labeled, layer=layers, classes="basic", overwrite=True)
    models: dict[str, Path | str] = {
        "bundled": "bundled",
        "point labels": benchmark.train_model(f"{town}-points", west, classes="basic"),
        "footprints and tree polygons": benchmark.train_model(f"{town}-layers", labeled, classes="basic"),
    }
    return {f"{town} east, {name}": benchmark.score_town(east, model) for name, model in models.items()}


CASES: dict[str, Callable[[Benchmark], dict[str, str]]] = {
    "full": measure_full,
    "polygons": measure_polygons,
    "centerlines": measure_centerlines,
    "raster": measure_raster,
    "gain": measure_gain,
    "retention": measure_retention,
    "layers": measure_layers,
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--tiles", type=PATH, help="The directory with the real tiles.")
@click.option("--town", default="fr_dordogne_1", show_default=True, help="The tile of the case layers.")
@click.option("--minutes", type=float, default=2, show_default=True, help="The budget of each run.")
@click.option("--steps", type=click.IntRange(EPOCH_COUNT), help="A reproducible budget, in place of --minutes.")
@click.option("--areas", default=3, show_default=True, help="Simulated training areas.")
@click.option("--size", default=150.0, show_default=True, help="Their side length in meters.")
@click.option("--config", type=PATH, help="Settings for all runs. Use another --work for each.")
@click.option("--work", type=PATH, default="finetuning", show_default=True, help="The directory for data and models.")
def main(
    cases: tuple[str, ...],
    tiles: Path | None,
    town: str,
    minutes: float,
    steps: int | None,
    areas: int,
    size: float,
    config: Path | None,
    work: Path,
) -> None:
    budget = {"epochs": EPOCH_COUNT, "steps": steps // EPOCH_COUNT} if steps else {"minutes": minutes}
    work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(work, tiles, town, areas, size, budget | {"config": config})
    click.echo(f"Budget of each run: {f'{steps} steps' if steps else f'{minutes:g} minutes'}")
    for case in cases or CASES:
        for name, scores in CASES[case](benchmark).items():
            click.echo(f"{name:<52}{scores}")


if __name__ == "__main__":
    main()
