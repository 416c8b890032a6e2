"""The preparation of a survey model's training: from labeled clouds to its metadata, task and initial network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import LidarsegError, UsageError
from lidarseg.features.gain import require_fields
from lidarseg.io.cloud import Cloud
from lidarseg.io.dispatch import CloudStore
from lidarseg.io.model_file import Model
from lidarseg.io.strips import is_intensity_leveled, require_leveled_intensity
from lidarseg.labels.dimensions import LabelReader
from lidarseg.nets.segmenter import create_segmenter
from lidarseg.nets.weights import export_weights
from lidarseg.schema.architecture import Architecture
from lidarseg.schema.class_map import ClassMap
from lidarseg.schema.features import FUSED_FIELDS, FeatureSpec
from lidarseg.schema.geometry_features import DEFAULT_GEOMETRY
from lidarseg.schema.metadata import ModelMetadata, TrainingFileRecord
from lidarseg.training.checkpoint import RunIdentity
from lidarseg.training.corpus import Corpus, load_corpus
from lidarseg.training.driver import TrainingPlan, TrainingRun, build_training_notes
from lidarseg.training.finetuning.task import FineTuningTask
from lidarseg.training.finetuning.transfer import match_classes_by_code, transfer_weights
from lidarseg.training.holdout import select_validation_files
from lidarseg.training.ignored_points import check_ignored_points
from lidarseg.training.input_fields import InputFields, fit_feature_spec, select_input_fields
from lidarseg.training.input_files import InputFiles
from lidarseg.training.labeled_files import LabelCounts, LabeledFile, count_labels, select_labeled_files
from lidarseg.training.loop import TrainingState
from lidarseg.training.model_classes import define_model_classes, writes_noise
from lidarseg.training.segmentation import SegmentationTask
from lidarseg.training.settings import TrainingSettings

EPOCH_STEPS_PER_DEFAULT_MINUTE = 24
MIN_DEFAULT_MINUTES, MAX_DEFAULT_MINUTES = 3, 20


@dataclass(frozen=True)
class SurveyTraining:
    """A survey model that is ready to be trained."""

    settings: TrainingSettings  # with all defaults filled in
    metadata: ModelMetadata
    start: Model | None
    files: list[LabeledFile]  # for training and validation
    test_clouds: list[Cloud]
    corpus: Corpus
    task: SegmentationTask

    @property
    def label_counts(self) -> LabelCounts:
        return count_labels(self.files)

    def build_plan(self, test_seconds: float) -> TrainingPlan:
        counts = [count for _, count in sorted(self.label_counts.items())]
        identity = RunIdentity(self.settings, self.metadata, {"labels": counts})
        return TrainingPlan(identity, self.task, self._build_network, {"score", "temperature"}, test_seconds)

    def validate_start(self) -> dict[str, Any] | None:
        """Return the starting model's scores on the validation points, if the run distills from it."""
        return self.task.validate_teacher() if isinstance(self.task, FineTuningTask) else None

    def build_model(self, state: TrainingState, path: Path) -> Model:
        """Return the model with the best weights of `state`, its calibrated temperature and the `bias` setting."""
        weights = state.get_tensors("best.")
        if isinstance(self.task, FineTuningTask):
            weights = self.task.interpolate_weights(weights)
        biases = [self.settings.bias.get(str(definition.code), 0) for definition in self.metadata.classes]
        weights["classify.bias"] = weights["classify.bias"] + np.array(biases, np.float32)
        notes = build_training_notes(self.settings, state)
        return Model(replace(self.metadata, temperature=state.best["temperature"], training=notes), weights, path)

    def _build_network(self) -> nn.Module:
        network = create_segmenter(self.metadata)
        if self.start and isinstance(self.task, FineTuningTask):
            transfer_weights(self.start, self.metadata, network, self.task.relations.source_indices)
            self.task.initial_weights = export_weights(network)
        elif self.start:
            source_indices = match_classes_by_code(self.start.metadata, self.metadata)
            transfer_weights(self.start, self.metadata, network, source_indices)
        return network


def select_architecture(settings: TrainingSettings, start: Model | None) -> Architecture:
    """Return the architecture of `start`, or else the one that `settings` name, with the `network` overrides."""
    if start and settings.arch not in (None, start.metadata.architecture.name):
        raise UsageError(f"--from gives a {start.metadata.architecture.name} network; leave out --arch")
    return settings.build_architecture(start.metadata.architecture if start else None)


def prepare_survey_training(
    run: TrainingRun,
    settings: TrainingSettings,
    start: Model | None,
    inputs: InputFiles,
    cloud_store: CloudStore,
    array_store: ArrayStore,
) -> SurveyTraining:
    """Read and check the `inputs`, and load their points into `array_store`, which must outlive the training."""
    architecture = select_architecture(settings, start)
    settings = run.complete_settings(settings, architecture.name)
    class_map = ClassMap.from_source(settings.classes)
    clouds = {path: cloud_store.open_cloud(path, inputs.sources) for path in inputs.training_paths}
    test_clouds: list[Cloud] = [cloud_store.open_cloud(path, inputs.sources) for path in inputs.test_paths]
    for cloud in test_clouds:
        LabelReader(cloud, class_map, settings.label_field)  # checks that the field exists

    fields = select_input_fields(settings, list(clouds.values()), start.metadata.inputs if start else None)
    file_by_path = {
        path: LabeledFile.from_cloud(cloud, class_map, settings.label_field, fields.band_fields)
        for path, cloud in clouds.items()
    }
    files = select_labeled_files(list(file_by_path.values()), settings.classes, 1 if settings.uses_distillation else 2)
    select_validation_files(files, [file_by_path[path] for path in inputs.validation_paths] if settings.val else None)

    metadata = _build_metadata(files, fields, class_map, architecture, settings, start)
    if run.checkpoint:  # the defaults may have changed since the run began
        stored_metadata = run.checkpoint.read_metadata(ModelMetadata)
        metadata = replace(metadata, architecture=stored_metadata.architecture, geometry=stored_metadata.geometry)
    _check_bias(settings, metadata)
    check_ignored_points(files, class_map, [definition.code for definition in metadata.classes])
    for cloud in test_clouds:
        require_fields(metadata.inputs, cloud)
        if metadata.leveled_intensity:
            require_leveled_intensity(cloud)

    labels = sorted(count_labels(files))
    corpus = load_corpus(files, labels, metadata, settings.weights, array_store)
    task: SegmentationTask
    if start and settings.uses_distillation:
        uses_las_codes = files[0].reader.uses_las_codes
        task = FineTuningTask(corpus.areas, labels, metadata, settings, run.device, start, class_map, uses_las_codes)
    else:
        task = SegmentationTask(corpus.areas, labels, metadata, settings, run.device)
    if not settings.has_budget:
        minutes = round(task.steps / EPOCH_STEPS_PER_DEFAULT_MINUTE)
        settings = replace(settings, minutes=float(np.clip(minutes, MIN_DEFAULT_MINUTES, MAX_DEFAULT_MINUTES)))
    return SurveyTraining(settings, metadata, start, files, test_clouds, corpus, task)


def _build_metadata(
    files: Sequence[LabeledFile],
    fields: InputFields,
    class_map: ClassMap,
    architecture: Architecture,
    settings: TrainingSettings,
    start: Model | None,
) -> ModelMetadata:
    teacher = start.metadata if start and settings.uses_distillation else None
    classes = define_model_classes(files, class_map, teacher)
    if len(classes) < 2:
        raise LidarsegError("the labels have only one class, and the class map leaves out those of the --from model")
    records = [TrainingFileRecord(Path(file.name).name, file.fingerprint) for file in files if not file.is_validation]
    if start:
        records = [*start.metadata.trained_on, *records]
    spec = fit_feature_spec(fields, files, start.metadata.inputs if start else FeatureSpec())
    uses_fused_bands = bool(set(spec.columns) & set(FUSED_FIELDS))
    return ModelMetadata(
        architecture=architecture,
        inputs=spec,
        classes=classes,
        noise=writes_noise(class_map, teacher),
        trained_on=tuple(dict.fromkeys(records)),
        geometry=start.metadata.geometry if start else DEFAULT_GEOMETRY,
        leveled_intensity=uses_fused_bands and all(is_intensity_leveled(file.cloud) for file in files),
    )


def _check_bias(settings: TrainingSettings, metadata: ModelMetadata) -> None:
    codes = [str(definition.code) for definition in metadata.classes]
    if unknown_codes := sorted(settings.bias.keys() - codes):
        raise LidarsegError(f"'bias' names the class '{unknown_codes[0]}', and the labels have {', '.join(codes)}")
