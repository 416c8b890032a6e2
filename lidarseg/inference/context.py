"""The model and options that all jobs of one prediction share, and the scan that checks a survey against them."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from lidarseg.core.errors import FileError
from lidarseg.core.patterns import Source
from lidarseg.core.progress import ProgressCallback, ignore_progress, logger
from lidarseg.features.bands import BandSamples
from lidarseg.features.gain import (
    Gain,
    check_band_scale,
    estimate_gains,
    get_checked_fields,
    parse_gains,
    require_fields,
)
from lidarseg.features.gain_correction import estimate_gain_corrections
from lidarseg.features.neighborhood import CELL_SIZE_VOXELS, CONTEXT_CELLS
from lidarseg.inference.classifier import Classifier, create_runner
from lidarseg.inference.options import PredictionOptions, parse_precision
from lidarseg.io.las.reader import LasFile
from lidarseg.io.model_file import Model, ModelOrigin, select_model
from lidarseg.io.reading import Reading
from lidarseg.io.strips import require_leveled_intensity
from lidarseg.tiling.batch import BatchDriver
from lidarseg.tiling.items import TileItem


@dataclass(eq=False)
class ModelItem(TileItem):
    """A tile that a model will classify. The scan samples its bands."""

    samples: BandSamples
    gain_corrections: dict[str, float] = field(init=False, default_factory=dict)  # by band field, for its survey

    @property
    def scan_fields(self) -> Sequence[str]:
        return ("classification", "withheld", *self.samples.fields) if self.samples.fields else ()

    def scan_chunk(self, records: np.ndarray) -> None:
        self.samples.add_points(self.cloud, records)


ModelItemT = TypeVar("ModelItemT", bound=ModelItem)


@dataclass
class PredictionContext:
    """A model with its options. Pickling leaves the loaded network out, so each Dask worker loads its own."""

    model: Model
    options: PredictionOptions
    device: str
    precision: str
    reading: Reading
    gains: dict[str, float] = field(default_factory=dict)  # by band field; NaN hides the band
    model_digest: str = ""  # computed once, since a worker may not see the model's file
    needs_gain_estimate: bool = False  # for `--gain auto`
    allows_gain_correction: bool = False  # without `--gain`, moderate differences of scale are corrected
    model_origin: ModelOrigin | None = None
    _classifier: Future[Classifier] | None = field(default=None, repr=False)

    @classmethod
    def from_model(
        cls,
        model: Source | None = None,
        *,
        options: PredictionOptions | None = None,
        gain: Gain = None,
        device: str = "auto",
        precision: str = "auto",
        reading: Reading | None = None,
    ) -> Self:
        """Read the model that `model` selects, as `--model` does, and validate the options."""
        precision = parse_precision(precision)
        selected_model, origin = select_model(model)
        gains = parse_gains(selected_model.metadata.inputs, gain)
        return cls(
            selected_model,
            options or PredictionOptions(),
            device,
            precision,
            reading or Reading(),
            gains or {},
            selected_model.digest,
            needs_gain_estimate=gains is None,
            allows_gain_correction=gain is None,
            model_origin=origin,
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_classifier": None}

    @property
    def context_meters(self) -> float:
        """The distance up to which other points can affect a point's class."""
        return CONTEXT_CELLS * CELL_SIZE_VOXELS * self.model.metadata.architecture.voxel

    @property
    def classifier(self) -> Classifier:
        """The loaded network. Waits for `start_loading_classifier`, and calls it if nothing has."""
        return self.start_loading_classifier().result()

    def start_loading_classifier(self) -> Future[Classifier]:
        """Load the network, and torch if it needs that, in a background thread while the points are read."""
        if self._classifier is None:
            pool = ThreadPoolExecutor(1)
            self._classifier = pool.submit(self._load_classifier)
            pool.shutdown(wait=False)
        return self._classifier

    def _load_classifier(self) -> Classifier:
        return Classifier(self.model, create_runner(self.model, self.device, self.precision), self.options.votes)

    def with_item_gains(self, item: ModelItem) -> Self:
        """Return the context with the gain corrections of `item`'s survey. It shares a classifier that is loading."""
        return replace(self, gains=self.gains | item.gain_corrections) if item.gain_corrections else self

    def create_item(self, name: str, output: Path | None, cloud: LasFile) -> ModelItem:
        """Return the batch item for `cloud`. Raises a `FileError` if it lacks a field that the model needs."""
        feature_spec = self.model.metadata.inputs
        require_fields(feature_spec, cloud, is_fallback_model=self.model_origin is ModelOrigin.BUNDLED)
        if self.model.metadata.leveled_intensity:
            require_leveled_intensity(cloud)
        return ModelItem(name, output, cloud, BandSamples(get_checked_fields(feature_spec)))


def scan_for_prediction(
    batch: BatchDriver,
    items: Sequence[ModelItemT],
    context: PredictionContext,
    progress: ProgressCallback = ignore_progress,
) -> list[list[ModelItemT]]:
    """Log the model, scan `items`, set `context.gains` if they are automatic, and return the items of each survey.

    Items whose bands are not on the model's scale are recorded as failed in `batch`, and left out.
    """
    logger.info(f"Model: {context.model.name} ({context.model_origin})")
    if items and batch.executor.is_local and not batch.options.resume:
        context.start_loading_classifier()
    items = batch.scan_tiles(items, progress)
    feature_spec = context.model.metadata.inputs
    if context.needs_gain_estimate and items:
        context.gains = estimate_gains(feature_spec, BandSamples.merge_samples([item.samples for item in items]))
        description = ", ".join(f"{name} {gain:g}" for name, gain in context.gains.items())
        logger.info(f"Gain: {description or 'the model needs none'}")
    return [_check_survey_bands(batch, survey_items, context) for survey_items in batch.group_items(items)]


def _check_survey_bands(batch: BatchDriver, items: list[ModelItemT], context: PredictionContext) -> list[ModelItemT]:
    """Set the gain corrections of one survey's items, and return those whose bands are on the model's scale."""
    feature_spec = context.model.metadata.inputs
    survey_samples = BandSamples.merge_samples([item.samples for item in items])
    corrections = estimate_gain_corrections(feature_spec, survey_samples) if context.allows_gain_correction else {}
    if corrections:
        subject = items[0].name if len(items) == 1 else f"{items[0].name} and {len(items) - 1} more"
        factors = ", ".join(f"{name} by {factor:g}" for name, factor in corrections.items())
        logger.info(f"{subject}: multiplied {factors} to match the model's scale; --gain 1 prevents this.")
    valid_items = []
    for item in items:
        if corrections:
            item.gain_corrections = corrections
            item.digest += repr(corrections)
        try:
            check_band_scale(feature_spec, context.gains | corrections, item.name, item.samples, survey_samples)
            valid_items.append(item)
        except FileError as error:
            batch.record_failure(item.name, error)
    return valid_items
