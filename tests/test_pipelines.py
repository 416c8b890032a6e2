"""`lidarseg run`: stage graphs, overrides, validation and the shipped pipelines, against real PDAL."""

import subprocess
from pathlib import Path

import laspy
import numpy as np
import pytest
import rasterio
from pipeline_support import (
    PASS_THROUGH,
    PREDICT,
    assert_equal_clouds,
    list_channel_files,
    write_legacy_cloud,
    write_pipeline,
)
from support import (
    CLI_COMMAND,
    SCENE_ORIGIN,
    assert_cli_error,
    compute_agreement,
    generate_scene,
    read_classification,
    run_cli,
    select_points,
    write_scene,
)

from lidarseg.io.las.reader import LasFile
from lidarseg.io.pdal import execute_pdal_stages
from lidarseg.pipeline.document import list_shipped_pipelines
from lidarseg.pipeline.run import run
from lidarseg.pipeline.stages import STAGE_DEFINITIONS, get_option_types

EMPTYING_FILTER = {"type": "filters.expression", "expression": "Classification == 99"}


def test_pass_through_stages_do_not_change_predictions(base):
    run_cli("predict", base, "-o", "plain.laz", "--model", "bundled")
    result = run_cli("run", write_pipeline(base, PASS_THROUGH, PREDICT, PASS_THROUGH, "out.laz"), "--json").json
    assert result["files"] == [{"output": "out.laz", "points": len(read_classification(base))}]
    assert_equal_clouds("plain.laz", "out.laz")


def test_legacy_format_keeps_overlap_class_and_scaled_fields():
    run_cli("run", write_pipeline(write_legacy_cloud("a.las"), PASS_THROUGH, "out.las"))
    assert laspy.read("out.las").points.array.tobytes() == laspy.read("a.las").points.array.tobytes()
    layout = LasFile(Path("out.las")).layout
    assert layout.get_vlr_data(("example", 7)) == b"payload"
    assert (layout.header["minor"], layout.extras[0].name) == (2, "echo width")


def test_field_that_pdal_drops_is_reported():
    write_scene("a.las", generate_scene(5), Time=np.uint32(7))
    assert "under their names: Time" in run_cli("run", write_pipeline("a.las", PASS_THROUGH, "out.las")).stderr


def test_tags_branches_and_overrides(base, base_labels):
    path = write_pipeline(
        {"type": "readers.las", "filename": "absent.las"},
        {"type": "filters.lidarseg.predict", "tag": "all"},
        {"type": "writers.las", "filename": "all.las"},
        EMPTYING_FILTER | {"tag": "ground"},
        {"type": "writers.las", "filename": "ground.las"},
        EMPTYING_FILTER | {"inputs": ["all"]},
        {"type": "writers.text", "filename": "roofs.csv"},
    )
    run_cli(
        "run",
        path,
        "--stage.ground.expression=Classification == 2",
        *("--filters.expression.expression", "Classification == 6"),
        f"--readers.las.filename={base}",
        "--filters.lidarseg.predict.model=bundled",
    )
    assert compute_agreement("all.las", base_labels) == 1
    assert read_classification("ground.las").tolist() == [2] * np.sum(base_labels == 2)
    assert len(Path("roofs.csv").read_text().splitlines()) == 1 + np.sum(base_labels == 6)


def test_options_as_json_as_overrides_and_as_command_options():
    source = write_scene("a.las", generate_scene(20))
    command_options = ("--model", "bundled", "--keep", "2,6", "--entropy")
    run_cli("predict", source, "-o", "plain.las", *command_options)
    run_cli("run", write_pipeline(source, PREDICT | {"keep": [2, 6], "entropy": True}, "json.las"))
    overrides = ("--stage.p.keep=2", "--stage.p.keep=6", "--stage.p.entropy=True")
    run_cli("run", write_pipeline(source, PREDICT | {"tag": "p"}, "overrides.las"), *overrides)
    run_cli("run", "predict", *command_options, source, "-o", "options.las")
    for output in ("json.las", "overrides.las", "options.las"):
        assert_equal_clouds("plain.las", output)


def test_every_stage_has_typed_options():
    descriptions = {stage_type: get_option_types(stage_type) for stage_type in STAGE_DEFINITIONS}
    assert all(descriptions.values())
    predict_options = descriptions[PREDICT["type"]]
    expected = {"keep": "whole numbers", "votes": "a whole number", "min_confidence": "a number", "gain": "text"}
    assert {name: predict_options[name].description for name in expected} == expected
    assert not {"report", "overwrite", "scheduler"} & set(predict_options)


def test_views_are_classified_as_one_survey(base, base_labels):
    origin = {"origin_x": SCENE_ORIGIN[0] - 1, "origin_y": SCENE_ORIGIN[1] - 1}
    splitter = {"type": "filters.splitter", "length": 31, **origin}
    path = write_pipeline(base, splitter, PREDICT, {"type": "writers.las", "filename": "t#.las"}, "all.las")
    result = run_cli("run", path, "--json").json
    assert [file["output"] for file in result["files"]] == ["t1.las", "t2.las", "t3.las", "t4.las", "all.las"]
    actual_order, expected_order = (np.lexsort(laspy.read(cloud).xyz.T) for cloud in ("all.las", base))
    assert compute_agreement(read_classification("all.las")[actual_order], base_labels[expected_order]) > 0.999
    assert ".las: exists" in assert_cli_error("run", path, "-o", "other.las")


def test_merging_keeps_every_coordinate():
    points = generate_scene(10)
    write_scene("t1.las", select_points(points, slice(100)), scale=0.01)
    write_scene("t2.las", select_points(points, slice(100, 300)), corner=(500_100.0, 4_800_000.0, 0.0))
    run_cli("run", write_pipeline("t?.las", "out.las"))
    expected_xyz = np.concatenate([laspy.read(path).xyz for path in ("t1.las", "t2.las")])
    assert np.abs(laspy.read("out.las").xyz - expected_xyz).max() < 1e-8


@pytest.mark.parametrize(
    "later_stages",
    [
        [],
        [{"type": "filters.range", "limits": "Z[0:1]"}],
        [{"type": "filters.splitter"}],
        [PREDICT],
        [{"type": "filters.lidarseg.normalize"}],
    ],
)
@pytest.mark.parametrize("writer", ["out.laz", "out.copc.laz", {"filename": "out.las", "scale_x": 0.01}])
def test_filter_that_leaves_no_points_gives_an_empty_file(later_stages, writer):
    source = write_scene("a.las", generate_scene(5))
    (file,) = run_cli("run", write_pipeline(source, EMPTYING_FILTER, *later_stages, writer), "--json").json["files"]
    output = laspy.read(file["output"])
    assert (file["points"], len(output), output.header.parse_crs().to_epsg()) == (0, 0, 32617)


def test_special_characters_in_paths_are_literal():
    directory = Path("""it's "a" #directory, $HOME; [1]""")
    directory.mkdir()
    source = write_scene(directory / "a [b].las", generate_scene(10))
    write_scene(directory / "a b.las", generate_scene(5))  # what the name would match as a pattern
    run_cli("run", "denoise", source, "-o", directory / 'out "x".laz')
    run_cli("run", write_pipeline(source, directory / "o'ut {1}.ply"))
    assert len(read_classification(directory / 'out "x".laz')) == len(read_classification(source))
    assert f"element vertex {len(read_classification(source))}\n" in (directory / "o'ut {1}.ply").read_text()


def test_json_with_comments_bom_and_crlf(base):
    text = f'// a comment\r\n[ "{base}", /* another */\r\n".//b.las" ]\r\n'
    Path("pipeline.json").write_text(text, encoding="utf-8-sig")
    run_cli("run", "pipeline.json")
    assert_equal_clouds(base, "b.las")


def test_python_function_takes_a_list_of_stages(base):
    result = run([{"type": "filters.head"}], base, "out.las", overrides={"filters.head.count": 7})
    assert result["files"] == [{"output": "out.las", "points": 7}]


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([{"type": "filters.lidarseg.predcit"}], "did you mean 'filters.lidarseg.predict'"),
        ([PREDICT | {"vote": 2}], "did you mean 'votes'"),
        ([PREDICT | {"votes": "many"}], "votes cannot be 'many'"),
        ([PREDICT | {"model": "absent.safetensors"}], "absent.safetensors: does not exist"),
        ([PREDICT, {"type": "filters.outliers"}], "did you mean 'filters.outlier'"),
        ([PREDICT, {"type": "filters.head", "cuont": 1}], "cuont"),
        ([PREDICT | {"inputs": ["undefined"]}], "tag 'undefined'"),
        ([PASS_THROUGH | {"tag": "a"}, PASS_THROUGH | {"tag": "a"}], "two stages have the tag"),
        ([7], "stage 2"),
        (["a\0.las"], "NUL"),
        ([PASS_THROUGH | {"step": float("nan")}], "not valid JSON"),
        ([{"type": "writers.las", "filename": "b.las", "minor_version": "two"}], "minor_version"),
    ],
)
def test_invalid_stages_are_refused_before_any_point_is_read(stages, cause):
    Path("a.las").write_text("not LAS")
    assert cause in assert_cli_error("run", write_pipeline("a.las", *stages, "out.las"))


def test_usage_errors(base):
    assert "did you mean 'terrain'" in assert_cli_error("run", "terain", base, "-o", "a.tif")
    assert "is also an input" in assert_cli_error("run", "denoise", base, "-o", base, "--overwrite")
    for arguments, cause in [
        (("predict", base), "has no filename"),
        (("fuse", base, "-o", "a.las"), "takes 3 inputs"),
        (("predict", base, "-o", "a.las", "--filters.crop.a=1"), "has no filters.crop"),
        (("denoise", base, "-o", "a.las", "--model", "bundled"), "no lidarseg stage of the pipeline has"),
        (("denoise", base, "-o", "a.las", "--overwite"), "--overwrite"),
        (("terrain", base, "-o", "a.laz"), ".tif"),
    ]:
        assert cause in assert_cli_error("run", *arguments, status=2)
    assert "has no writer" in assert_cli_error("run", write_pipeline(base, PASS_THROUGH), status=2)
    assert "cannot share" in assert_cli_error("run", write_pipeline(base, "STDOUT"), "--json", status=2)


def test_messages_name_the_input_and_not_a_scratch_file(titan):
    source = titan / "fused" / "area03.laz"
    path = write_pipeline(source, PASS_THROUGH, {"type": PREDICT["type"]}, "a.las")
    assert f"{source}: is a fused cloud" in assert_cli_error("run", path)


def test_titan_advice_works_and_notices_appear_once():
    channels = [write_scene(f"c{number}.las", generate_scene(20, seed=number), crs=None) for number in (1, 2, 3)]
    assert "--model bundled" in assert_cli_error("run", "titan", *channels, "-o", "out.laz")
    notices = run_cli("run", "titan", *channels, "-o", "out.laz", "--model", "bundled").stderr
    assert notices.count("declares no units") == 1 and "c1.las declares" in notices
    assert len(set(notices.splitlines())) == len(notices.splitlines())
    assert len(read_classification("out.laz")) == 3 * len(read_classification("c1.las"))


def test_help_lists_the_shipped_pipelines_and_show_prints_them():
    help_text, shipped = run_cli("run", "--help").stdout, list_shipped_pipelines()
    assert len(shipped) == 10 and all(name in help_text for name in shipped)
    assert all(stage_type.rpartition(".")[2] in help_text for stage_type in STAGE_DEFINITIONS)
    process = subprocess.run([*CLI_COMMAND, "run", "titan", "--show"], capture_output=True)
    assert process.stdout == shipped["titan"].read_bytes()


def test_denoise_flags_outliers_and_keeps_wires(titan):
    las = laspy.read(list_channel_files(titan)[0])
    las.Z[100] += int(80 / las.header.scales[2])
    las.write("a.las")
    run_cli("run", "denoise", "a.las", "-o", "out.las")
    is_new_noise = (read_classification("out.las") == 7) & (np.array(las.classification) != 7)
    assert is_new_noise[100] and is_new_noise.mean() < 0.001
    assert not is_new_noise[np.array(las.classification) == 14].any()


def test_fuse_by_file_names_and_by_tags(titan):
    mir, nir, green = list_channel_files(titan)
    run_cli("fuse", mir, nir, green, "-o", "plain.laz")
    run_cli("run", "fuse", green, mir, nir, "-o", "named.laz")
    assert_equal_clouds("plain.laz", "named.laz")
    run_cli("fuse", "--nir", nir, "--green", green, "-o", "two.laz", "--radius", 2)
    tagged = [green, PASS_THROUGH | {"tag": "green"}, {"filename": nir, "tag": "nir"}]
    run_cli("run", write_pipeline(*tagged, {"type": "filters.lidarseg.fuse", "radius": 2}, PASS_THROUGH, "tagged.laz"))
    assert_equal_clouds("two.laz", "tagged.laz")


def test_blocks_pipeline_equals_the_command(base):
    run_cli("blocks", base, "-o", "plain.laz", "--method", "fps-knn", "--points", 2048)
    run_cli("run", "blocks", base, "-o", "blocks.laz", "--stage.blocks.method=fps-knn", "--stage.blocks.points=2048")
    assert_equal_clouds("plain.laz", "blocks.laz")


def test_titan_pipeline_from_raw_channels_to_copc(titan, titan_model):
    channels = list_channel_files(titan)
    run_cli("run", "titan", *channels, "-o", "out.copc.laz", f"--stage.predict.model={titan_model}")
    run_cli("fuse", *channels, "-o", "fused.laz")
    run_cli("predict", "fused.laz", "-o", "plain.laz", "--model", titan_model)
    output, plain = laspy.read("out.copc.laz"), laspy.read("plain.laz")
    labels = [np.array(las.classification)[np.lexsort([las["channel"], *las.xyz.T])] for las in (output, plain)]
    assert compute_agreement(*labels) > 0.99
    assert len(execute_pdal_stages(["out.copc.laz"]).arrays[0]) == len(plain)
    assert {"HeightAboveGround", "intensity_green_norm", "confidence"} <= set(output.point_format.dimension_names)
    # This model's class 3 is Grass, which is terrain.
    assert np.median(np.abs(output["HeightAboveGround"][np.isin(output.classification, (2, 3, 11))])) < 0.05
    run_cli("run", "landcover", "out.copc.laz", "-o", "cover.tif")
    with rasterio.open("cover.tif") as raster:
        assert raster.tags()["CLASS_3"] == "Grass"
