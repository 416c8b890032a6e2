"""`info`: what a cloud, a directory or a model holds."""

from collections.abc import Iterable
from typing import Any

from lidarseg.core.errors import FileError, UsageError
from lidarseg.core.patterns import Source, to_path_list
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.evaluation.description import describe_cloud, describe_clouds, describe_model
from lidarseg.io.discovery import find_clouds, is_batch
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.model_file import Model, ModelOrigin, select_model
from lidarseg.io.reading import Reading

MODEL_SUFFIXES = (".safetensors", ".checkpoint")


def info(
    paths: Source | Iterable[Source],
    *,
    model: Source | None = None,
    reading: Reading | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Describe a model, or clouds and whether a model can run on them.

    Args:
        paths: Clouds, directories or patterns; or a model; or clouds and the model to check them against.
        model: The model to check clouds against. Default: as for `predict`.

    Returns:
        JSON data, whose `kind` is "model", "cloud" or "clouds". With "clouds", unreadable files are in `failed`.
    """
    paths = to_path_list(paths)
    model_paths = [path for path in paths if path.suffix.lower() in MODEL_SUFFIXES or str(path) == "bundled"]
    cloud_paths = [path for path in paths if path not in model_paths]
    if len(model_paths) == 1 and not cloud_paths:
        return describe_model(Model.from_source(model_paths[0]))
    if len(model_paths) > 1 or (model_paths and model):
        raise UsageError("give one model at a time")
    selected_model, origin = select_model(model_paths[0] if model_paths else model)
    is_fallback_model = origin is ModelOrigin.BUNDLED
    sources = find_clouds(cloud_paths)

    descriptions, errors = [], []
    with CloudStore(reading) as files:
        if not is_batch(cloud_paths):
            return describe_cloud(files.open_cloud(sources[0]), selected_model, is_fallback_model)
        for done_count, source in enumerate(sources, 1):
            try:
                descriptions.append(describe_cloud(files.open_cloud(source), selected_model, is_fallback_model))
            except FileError as error:
                logger.error(str(error))
                errors.append(error)
            progress(done_count / len(sources))
    return describe_clouds(descriptions, errors, selected_model)
