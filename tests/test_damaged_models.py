"""Models, checkpoints and configuration files that are damaged or come from another program."""

import json
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import assert_cli_error, generate_scene, run_cli, write_scene

from lidarseg.core.errors import FileError
from lidarseg.io import model_file
from lidarseg.io.model_file import Model, read_tensor_file, write_tensor_file

RELEASED_MODEL_PATH = Path(__file__).parent / "fixtures" / "v0.1.0" / "survey.safetensors"
CHECKPOINT_PATH = Path("lidarseg-model.checkpoint")
TRAIN_ARGUMENTS = ("train", "--data", "in.las", "--config", "run.toml")


class CodeRunningPickle:
    """Creates ran.txt if it is unpickled."""

    def __reduce__(self):
        return open, ("ran.txt", "w")


def make_valid_model():
    model = Model.from_source("bundled")
    Model(model.metadata, model.weights, Path("copy.safetensors")).write_file(overwrite=True)
    return Path("copy.safetensors").read_bytes()


def make_edited_model(edit, kind="model"):
    """Return the bundled model after `edit(metadata, weights)`, with a valid checksum."""
    metadata, weights = read_tensor_file(model_file.BUNDLED_MODEL_PATH, "model")
    edit(metadata, weights)
    write_tensor_file(Path("copy.safetensors"), kind, metadata, weights, overwrite=True)
    return Path("copy.safetensors").read_bytes()


def make_model_without_checksum():
    with safetensors.safe_open(RELEASED_MODEL_PATH, "numpy") as file:
        document = json.loads(file.metadata()["lidarseg"])
    del document["checksum"]
    return safetensors.numpy.save(safetensors.numpy.load_file(RELEASED_MODEL_PATH), {"lidarseg": json.dumps(document)})


def set_nan_bias(metadata, weights):
    weights["classify.bias"] = weights["classify.bias"] * np.nan


def repeat_a_class(metadata, weights):
    metadata["classes"][0] = metadata["classes"][1]


BAD_MODELS = {
    "no bytes": (lambda: b"", "damaged"),
    "truncated": (lambda: make_valid_model()[:100_000], "damaged"),
    "padded with zeros": (lambda: make_valid_model()[:-5000] + bytes(5000), "checksum"),
    "version 1 padded with zeros": (lambda: RELEASED_MODEL_PATH.read_bytes()[:-500] + bytes(500), "checksum"),
    "another voxel size": (lambda: make_valid_model().replace(b'voxel\\": 0.', b'voxel\\": 4.'), "checksum"),
    "no checksum": (make_model_without_checksum, "no checksum"),
    "a pickle": (lambda: pickle.dumps(CodeRunningPickle()), "not a lidarseg model"),
    "another program's": (lambda: safetensors.numpy.save({"w": np.ones(3)}, {"format": "pt"}), "not a lidarseg model"),
    "a checkpoint": (lambda: make_edited_model(lambda *_: None, "checkpoint"), "is a checkpoint"),
    "a later version": (lambda: make_edited_model(lambda metadata, _: metadata.update(format=9)), "upgrade"),
    "an unknown key": (
        lambda: make_edited_model(lambda metadata, _: metadata.update(temprature=1)),
        "did you mean 'temperature'",
    ),
    "a missing key": (lambda: make_edited_model(lambda metadata, _: metadata.pop("inputs")), "'inputs' is missing"),
    "one code twice": (lambda: make_edited_model(repeat_a_class), "same code"),
    "damaged scores": (
        lambda: make_edited_model(lambda metadata, _: metadata.update(training={"validation": 3})),
        "scores",
    ),
    "NaN weights": (lambda: make_edited_model(set_nan_bias), "not finite"),
}


@pytest.mark.parametrize("name", BAD_MODELS)
def test_a_bad_model_is_refused(base, name):
    make_content, cause = BAD_MODELS[name]
    Path("bad.safetensors").write_bytes(make_content())
    for command in (("predict", base, "-o", "out.las", "--model"), ("train", "--data", base, "--from"), ("info",)):
        line = assert_cli_error(*command, "bad.safetensors")
        assert line.startswith("Error: bad.safetensors: ") and cause in line
    assert not Path("out.las").exists() and not Path("ran.txt").exists()


def test_no_single_bit_flip_changes_what_is_read():
    path = Path("small.safetensors")
    metadata = {"voxel": 0.75, "names": ["a", "é"], "codes": {"2": 1}}
    tensors = {"weight": np.arange(6, dtype="f4").reshape(2, 3), "step": np.array(3)}
    write_tensor_file(path, "model", metadata, tensors, overwrite=False)
    original = path.read_bytes()
    refusal_count = 0
    for bit in range(8 * len(original)):
        damaged = bytearray(original)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            read_metadata, read_tensors = read_tensor_file(path, "model")
        except FileError:
            refusal_count += 1
        else:  # such as the letter case of a JSON escape
            assert read_metadata == metadata
            np.testing.assert_equal(read_tensors, tensors)
    assert refusal_count > 0.99 * 8 * len(original)
    path.write_bytes(original)
    np.testing.assert_equal(read_tensor_file(path, "model"), (metadata, tensors))


def test_weights_of_another_network_are_refused(base):
    Path("bad.safetensors").write_bytes(make_edited_model(lambda metadata, _: metadata["classes"].pop()))
    line = assert_cli_error("predict", base, "-o", "out.las", "--model", "bad.safetensors")
    assert "bad.safetensors: has weights that do not match" in line and not Path("out.las").exists()


def test_a_damaged_default_model_is_not_skipped(base):
    Path("lidarseg-model.safetensors").write_bytes(b"version https://git-lfs")
    assert "lidarseg-model.safetensors: is damaged" in assert_cli_error("predict", base, "-o", "out.las")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch = 3", "did you mean 'epochs'"),
        ("[augment]\nthinn = 0.5", "did you mean 'thin'"),
        ("[network]\nvoxl = 1", "did you mean 'voxel'"),
        ('epochs = "3"', "'epochs' must be"),
        ("minutes = nan", "a number"),
        ("minutes = 1" + "0" * 400, "a number"),
        ("epochs = 0", "above 0"),
        ("epochs = 1\nEpochs = 2", "given twice"),
        ("epochs: 3", "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_configuration_is_refused(base, text, cause):
    Path("run.toml").write_text(text)
    line = assert_cli_error("train", "--data", base, "--config", "run.toml")
    assert line.startswith("Error: run.toml: ") and cause in line


def test_a_checkpoint_survives_a_full_disk_and_only_a_valid_one_resumes(monkeypatch):
    write_scene("in.las", generate_scene(40, 2))
    Path("run.toml").write_text("epochs = 2\nsteps = 1")
    write_output, original_limits = model_file.write_atomic_output, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fail_second_write(*arguments, **options):
        if CHECKPOINT_PATH.exists():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))
        try:
            write_output(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    with monkeypatch.context() as patch:
        patch.setattr(model_file, "write_atomic_output", fail_second_write)
        assert str(CHECKPOINT_PATH) in assert_cli_error(*TRAIN_ARGUMENTS)
    assert sorted(path.name for path in Path().iterdir()) == ["in.las", CHECKPOINT_PATH.name, "run.toml"]

    valid_copy = shutil.copy(CHECKPOINT_PATH, "valid")
    content = CHECKPOINT_PATH.read_bytes()
    metadata, tensors = read_tensor_file(CHECKPOINT_PATH, "checkpoint")
    write_tensor_file(Path("stateless"), "checkpoint", metadata | {"state": None}, tensors, overwrite=False)
    for bad_content in (
        content[:-1000],
        content[:-1000] + b"\1" * 1000,
        pickle.dumps(CodeRunningPickle()),
        make_valid_model(),
        Path("stateless").read_bytes(),
    ):
        CHECKPOINT_PATH.write_bytes(bad_content)
        assert assert_cli_error(*TRAIN_ARGUMENTS, "--resume").startswith(f"Error: {CHECKPOINT_PATH}: ")
    assert not Path("ran.txt").exists()
    shutil.copy(valid_copy, CHECKPOINT_PATH)
    assert "Resuming after epoch 1" in run_cli(*TRAIN_ARGUMENTS, "--resume").stderr
    run_cli("info", "lidarseg-model.safetensors")
