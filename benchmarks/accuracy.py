"""Score a model, or PDAL's SMRF, on public tiles whose classes are erased first. Prints Markdown.

The directory's labels.toml says which scores each producer's labels support. docs/model.md defines them.
"""

import json
import subprocess
import tempfile
import tomllib
from pathlib import Path

import click
import laspy
import numpy as np
from inputs import CORPUS
from scipy import ndimage
from scipy.interpolate import griddata

import lidarseg

OUTPUT_CODES = {"building": [6], "water": [9], "wire": [13, 14], "tower": [15], "bridge": [17]}
MIOU_CLASSES = (([2], [2]), ([4, 5], [3, 4, 5]), ([6], [6]))  # reference codes, predicted codes
TERRAIN_CODES = [2, 9]
BORDER_PIXELS = MAX_REFERENCE_DISTANCE_PIXELS = 3
BLUNDER_METERS = 3.0
SMRF_STAGES = [{"type": "filters.elm"}, {"type": "filters.smrf", "ignore": "Classification[7:7]"}]


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return 100 * np.count_nonzero(first & second) / np.count_nonzero(first | second)


def grid_terrain(points: np.ndarray, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a 1 m raster of the TIN through each pixel's mean point, and a mask of the pixels that have one."""
    pixels = tuple(points[:, :2].astype(int).T)
    sums = np.zeros((*shape, 4))
    np.add.at(sums, pixels, np.c_[points, np.ones(len(points))])
    is_occupied = sums[..., 3] > 0
    means = sums[is_occupied, :3] / sums[is_occupied, 3:]
    return griddata(means[:, :2], means[:, 2], tuple(np.indices(shape) + 0.5)), is_occupied


def score_terrain(xyz: np.ndarray, reference_mask: np.ndarray, predicted_mask: np.ndarray) -> dict[str, float]:
    xyz = xyz - np.floor(xyz.min(0))
    shape = xyz[:, :2].max(0).astype(int) + 1
    reference, has_reference = grid_terrain(xyz[reference_mask], shape)
    predicted, _ = grid_terrain(xyz[predicted_mask], shape)
    is_inside = ndimage.binary_erosion(~np.isnan(reference), iterations=BORDER_PIXELS)
    is_compared = is_inside & (ndimage.distance_transform_edt(~has_reference) <= MAX_REFERENCE_DISTANCE_PIXELS)
    pixels = tuple(xyz[predicted_mask, :2].astype(int).T)
    deviations = np.abs(xyz[predicted_mask, 2] - reference[pixels])[is_inside[pixels]]
    rmse = np.sqrt(np.nanmean(np.square(predicted - reference)[is_compared]))
    return {"terrain RMSE": rmse, "blunders": 10_000 * np.mean(deviations > BLUNDER_METERS)}


def score_classes(xyz: np.ndarray, reference: np.ndarray, predicted: np.ndarray, rules: dict) -> dict[str, float]:
    scores = {}
    if "miou" in rules["metrics"]:
        is_counted = np.isin(reference, [2, 4, 5, 6])
        masks = [(np.isin(reference, true), np.isin(predicted, codes) & is_counted) for true, codes in MIOU_CLASSES]
        scores["mIoU"] = np.mean([compute_iou(*pair) for pair in masks if pair[0].any()])
    if "terrain" in rules["metrics"]:
        scores |= score_terrain(xyz, np.isin(reference, TERRAIN_CODES), np.isin(predicted, TERRAIN_CODES))
    if "isprs" in rules["metrics"]:
        scores["total error"] = 100 * np.mean((reference == 2) ^ (predicted == 2))
    is_counted = ~np.isin(reference, rules.get("ignore", []))
    for name, codes in rules.get("iou", {}).items():
        is_predicted = np.isin(predicted, OUTPUT_CODES[name])
        scores[f"{name} IoU"] = compute_iou(np.isin(reference, codes) & is_counted, is_predicted & is_counted)
    for name in rules.get("absent", []):
        scores[f"false {name}"] = 1e6 * np.mean(np.isin(predicted, OUTPUT_CODES[name]))
    return scores


def score_tile(path: Path, rules: dict, model: str, scratch_directory: Path) -> dict[str, float]:
    tile = laspy.read(path)
    tile.points = tile.points[~np.isin(tile.classification, rules.get("drop", []))]
    tile.header.version = max(tile.header.version, laspy.header.Version(1, 1))  # laspy cannot write 1.0
    reference = np.array(tile.classification)
    tile.classification = np.zeros_like(reference)
    input_path, output_path = scratch_directory / "input.las", scratch_directory / "output.las"
    tile.write(input_path)
    if model == "smrf":
        writer = {"type": "writers.las", "filename": str(output_path), "forward": "scale,offset"}
        pipeline = json.dumps([str(input_path), *SMRF_STAGES, writer])
        subprocess.run(["pdal", "pipeline", "--stdin"], input=pipeline, text=True, check=True)
    else:
        lidarseg.predict(input_path, output_path, model=model, overwrite=True)
    return score_classes(tile.xyz, reference, np.array(laspy.read(output_path).classification), rules)


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path), default=CORPUS / "als" / "test")
@click.option("--model", default="bundled", show_default=True, help="A model, or 'smrf'.")
def main(directory: Path, model: str) -> None:
    tiles = tomllib.loads((directory / "labels.toml").read_text())
    with tempfile.TemporaryDirectory() as scratch:
        rows = {name: score_tile(directory / f"{name}.laz", tiles[name], model, Path(scratch)) for name in tiles}
    columns = list(dict.fromkeys(column for scores in rows.values() for column in scores))
    rows["Mean"] = {column: np.mean([row[column] for row in rows.values() if column in row]) for column in columns}
    click.echo(f"| Tile | {' | '.join(columns)} |\n|---{'|---:' * len(columns)}|")
    for name, scores in rows.items():
        click.echo(
            f"| {name} | {' | '.join(f'{scores[column]:.2f}' if column in scores else '' for column in columns)} |"
        )


if __name__ == "__main__":
    main()
