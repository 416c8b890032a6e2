"""`train --from`: what the model keeps, how sparse labels divide a class, and how they are validated."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.stats import multivariate_normal
from support import assert_cli_error, generate_scene, read_classification, run_cli, write_scene

import lidarseg
from lidarseg.io.model_file import Model
from lidarseg.schema.class_map import ClassMap
from lidarseg.training.finetuning.propagation import MIN_LIKELIHOOD_RATIO, BandDiscriminant
from lidarseg.training.finetuning.relations import FALLBACK_CREDIT, ClassRelations

GROUND, GRASS, TREE, BUILDING, WATER, ROAD, WIRE = 2, 3, 5, 6, 9, 11, 14
POLYGON_CORNERS = [(x, y) for x in (1, 13, 25, 37, 49) for y in (1, 29)] + [(1, 53), (13, 53), (25, 53), (13, 41)]


def fine_tune(data, *options, steps=1, settings="replay = 0"):
    Path("run.toml").write_text(f"epochs = 1\nsteps = {steps}\nbatch = 2\n{settings}\n")
    return run_cli("train", "--data", data, "--from", "bundled", "--config", "run.toml", "--overwrite", *options)


def read_model_classes(model="lidarseg-model.safetensors"):
    return {definition.code: definition for definition in Model.from_source(model).metadata.classes}


def predict_codes(source, *options):
    run_cli("predict", source, "-o", "out.las", "--overwrite", *options)
    return read_classification("out.las")


def generate_road_scene():
    """Return a scene whose ground is a dark road for x from 12 to 36 m, and the index of each point's polygon or -1."""
    points = generate_scene(60, 3)
    xy, codes = points["xyz"][:, :2], points["classification"]
    is_road = (codes == GROUND) & (xy[:, 0] > 12) & (xy[:, 0] < 36)
    codes[is_road] = ROAD
    points["intensity"][is_road] //= 4
    polygon_indices = np.full(len(xy), -1)
    for index, corner in enumerate(POLYGON_CORNERS):
        polygon_indices[((xy >= corner) & (xy < np.add(corner, 4))).all(axis=1)] = index
    return points, polygon_indices


def test_unlabeled_classes_stay_in_the_model_and_keep_their_accuracy():
    points = generate_scene(60, 3)
    is_tree = points["classification"] == TREE
    write_scene("in.las", points, classification=np.where(is_tree, 0, points["classification"]))
    result = fine_tune("in.las", steps=16, settings="replay = 0.5")
    assert "Kept from the starting model" in result.stderr and "Before %" in result.stdout
    assert read_model_classes() == read_model_classes("bundled")
    assert Model.from_source("lidarseg-model.safetensors").metadata.noise
    assert np.mean(predict_codes("in.las")[is_tree] == TREE) > 0.9

    other_points = generate_scene(60, 3, seed=1)
    is_wire = np.arange(len(other_points["xyz"])) < 400
    x = np.tile(np.linspace(0, 60, 200), 2)
    other_points["xyz"][is_wire] = np.column_stack([x, np.repeat([30, 32], 200), 12 + (x - 30) ** 2 / 600])
    other_points["return_number"][is_wire], other_points["number_of_returns"][is_wire] = 1, 2
    other_points["intensity"][is_wire] = 150
    assert np.mean(predict_codes(write_scene("other.las", other_points))[is_wire] == WIRE) > 0.9


@pytest.mark.parametrize(
    ("class_map", "kept_codes", "omitted_codes"),
    [
        ("titan", {WIRE}, {1, WATER}),
        ("basic", set(), {1, WATER, WIRE}),
        ("ignore = [9]", {1, WIRE}, {WATER}),
        ("[[class]]\ncode = 1\nmerge = [14]", {1, WATER}, {WIRE}),
        ("others = 'ignore'\nclass = [{code = 2}, {code = 6}, {code = 9}]", {WATER}, {1, TREE, WIRE}),
    ],
)
def test_an_explicit_class_map_leaves_classes_out(class_map, kept_codes, omitted_codes):
    Path("map.toml").write_text(class_map)
    fine_tune(write_scene("in.las", generate_scene(40, 1)), "--classes", "map.toml" if "=" in class_map else class_map)
    codes = read_model_classes().keys()
    assert codes >= {GROUND, BUILDING} | kept_codes and not codes & omitted_codes


def test_unclassified_points_on_the_ground_do_not_replace_the_ground_class():
    points = generate_scene(40, 2)
    is_ground = points["classification"] == GROUND
    is_unclassified = is_ground & (np.random.default_rng(0).random(len(is_ground)) < 0.9)
    write_scene("in.las", points, classification=np.where(is_unclassified, 1, points["classification"]))
    fine_tune("in.las", steps=16, settings="replay = 0\ninterpolation = 0")
    assert np.mean(predict_codes("in.las")[is_ground] == GROUND) > 0.95


def test_the_saved_weights_are_interpolated_with_the_starting_model():
    data = write_scene("in.las", generate_scene(40, 1))
    fine_tune(data, "-o", "trained.safetensors", settings="replay = 0\ninterpolation = 0")
    fine_tune(data, "-o", "default.safetensors")
    sources = ("bundled", "trained.safetensors", "default.safetensors")
    start, trained, default = (Model.from_source(source).weights["classify.bias"] for source in sources)
    assert not np.array_equal(trained, start) and default == pytest.approx((start + trained) / 2, abs=1e-6)


def test_without_distillation_the_model_has_only_the_labeled_classes():
    result = fine_tune(write_scene("in.las", generate_scene(40, 1)), "--json", settings="distillation = 0")
    assert list(read_model_classes()) == [GROUND, TREE, BUILDING] and result.json["validation_before"] is None


def test_polygons_divide_the_ground_and_are_validated_whole():
    points, polygon_indices = generate_road_scene()
    expected_codes = points["classification"]
    write_scene("in.las", points, classification=np.where(polygon_indices >= 0, expected_codes, 0))
    result = fine_tune("in.las", "--classes", "titan", "--json", steps=40)
    assert "Ground is divided into Soil, Road" in result.stderr and "regions, held out whole" in result.stderr
    predicted_codes = predict_codes("in.las")
    for code in (GROUND, TREE, BUILDING, ROAD):
        assert np.mean(predicted_codes[expected_codes == code] == code) > 0.9

    before, after = (
        {row["code"]: row for row in result.json[key]["classes"]} for key in ("validation_before", "validation")
    )
    assert before[ROAD]["iou"] == 0 and after[ROAD]["iou"] > 0.9
    for code in (GROUND, ROAD):
        sizes = np.bincount(polygon_indices[(polygon_indices >= 0) & (expected_codes == code)])
        sums_of_whole_polygons = {*sizes, *np.add.outer(sizes, sizes).ravel()} - {0}
        assert before[code]["support"] == after[code]["support"] in sums_of_whole_polygons


def test_one_labeled_subclass_does_not_replace_its_parent():
    points, polygon_indices = generate_road_scene()
    expected_codes = points["classification"]
    write_scene("in.las", points, classification=np.where((polygon_indices >= 0) & (expected_codes == ROAD), ROAD, 0))
    assert "only one class" in assert_cli_error("train", "--data", "in.las")
    fine_tune("in.las", steps=100)
    predicted_codes = predict_codes("in.las")
    for code in (GROUND, ROAD):
        assert np.mean(predicted_codes[expected_codes == code] == code) > 0.9


def test_a_resumed_run_replaces_no_model_and_equals_an_uninterrupted_one():
    def interrupt_run(fraction):
        if fraction > 0.6:
            raise KeyboardInterrupt

    options = {"start": "bundled", "epochs": 2, "steps": 2, "batch": 2, "replay": 0}
    data = write_scene("in.las", generate_scene(40, 1))
    with pytest.raises(KeyboardInterrupt):
        lidarseg.train(data, "resumed.safetensors", progress=interrupt_run, **options)
    Path("resumed.safetensors").write_text("another model")
    with pytest.raises(lidarseg.LidarsegError, match="--overwrite"):
        lidarseg.train(data, "resumed.safetensors", resume=True, **options)
    Path("resumed.safetensors").unlink()
    lidarseg.train(data, "resumed.safetensors", resume=True, **options)
    lidarseg.train(data, "whole.safetensors", **options)
    resumed, whole = load_file("resumed.safetensors"), load_file("whole.safetensors")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


def compute_credits(labeled_codes, predicted_codes, uses_las_codes=True):
    """Return the credits by old and new code. The bundled model predicts `predicted_codes[code]` for each label."""
    start, class_map = Model.from_source("bundled").metadata, ClassMap()
    start_codes = [definition.code for definition in start.classes]
    codes = sorted({*start_codes, *labeled_codes})
    metadata = replace(start, classes=tuple(map(class_map.get_class_definition, codes)))
    probabilities = np.full((len(start_codes), len(codes)), np.nan)
    for code in labeled_codes:
        probabilities[:, codes.index(code)] = np.equal(start_codes, predicted_codes.get(code, code))
    relations = ClassRelations.from_models(start, metadata, class_map, labeled_codes, probabilities, uses_las_codes)
    return {
        start_code: {code: credit for code, credit in zip(codes, row) if credit}
        for start_code, row in zip(start_codes, relations.credits)
    }


def test_a_new_class_divides_the_class_that_the_starting_model_predicts_for_it():
    solar_panel = 64
    assert compute_credits([BUILDING, solar_panel], {solar_panel: BUILDING})[BUILDING] == {BUILDING: 1, solar_panel: 1}
    credits = compute_credits([solar_panel], {solar_panel: BUILDING})
    assert credits[BUILDING] == {BUILDING: 1, solar_panel: FALLBACK_CREDIT} and credits[TREE] == {TREE: 1}
    assert compute_credits([ROAD], {ROAD: WATER})[WATER] == {WATER: 1}  # a terrain class divides only the terrain


def test_equal_codes_in_another_field_are_not_assumed_to_be_one_class():
    credits = compute_credits([1, 6], {1: BUILDING, 6: WIRE}, uses_las_codes=False)
    assert credits[BUILDING] == {1: 1} and credits[1] == {} and 6 in credits[WIRE]


def test_the_discriminant_matches_gaussian_densities_with_missing_bands():
    rng = np.random.default_rng(0)
    point_classes = rng.integers(3, size=900)
    values = rng.normal(size=(900, 3)) @ rng.normal(size=(3, 3)) + rng.normal(size=(3, 3))[point_classes]
    discriminant = BandDiscriminant.from_samples(values, point_classes, [0, 1, 2, 3])
    assert discriminant.class_indices.tolist() == [0, 1, 2]
    assert discriminant.means[1] == pytest.approx(values[point_classes == 1].mean(axis=0))

    queries = np.where(rng.random((40, 3)) < 0.4, np.nan, values[:40])
    for query, ratios in zip(queries, discriminant.compute_likelihood_ratios(queries).T):
        bands = np.flatnonzero(np.isfinite(query))
        densities = np.ones(3)
        if len(bands):
            covariance = discriminant.covariance[np.ix_(bands, bands)]
            densities = np.array(
                [multivariate_normal(mean[bands], covariance).pdf(query[bands]) for mean in discriminant.means]
            )
        assert ratios == pytest.approx(np.maximum(densities / densities.max(), MIN_LIKELIHOOD_RATIO))
