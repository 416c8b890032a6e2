"""Writing rows of numbers as LAS, with no value lost."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import laspy
import numpy as np

from lidarseg.core.array_store import ArrayStore
from lidarseg.core.errors import LidarsegError
from lidarseg.core.progress import logger
from lidarseg.io.las.conversion import SCAN_ANGLE_STEP_DEGREES
from lidarseg.io.las.extra_bytes import BAND_NO_DATA, DESCRIPTION_PREFIX, ExtraBytesDescriptor
from lidarseg.io.las.layout import LasLayout, normalize_field_name
from lidarseg.io.las.vlr import Vlr
from lidarseg.io.las.writer import write_las
from lidarseg.io.tabular.columns import AXES, BAND_FIELDS
from lidarseg.io.tabular.coordinates import build_units_wkt, choose_scales_and_offsets
from lidarseg.io.tabular.statistics import ColumnStatistics

MAX_MEMORY_BYTES = 64 << 20  # of rows kept in memory between the two passes
TEXT_CODES_KEY = ("lidarseg", 100)  # the EVLR that maps the codes of text columns to their texts
OWN_LABELS_PROVENANCE = {"table_labels": True, "own_codes": True}  # 0 is a class; 7, 12 and 18 are not reserved
RADIOMETRIC_FIELDS = ("intensity", "red", "green", "blue", "nir")
MAX_RADIOMETRIC_VALUE = 65535
PTS_INTENSITY_OFFSET = 2048  # PTS intensities start at -2048
MAX_SCAN_ANGLE_DEGREES = 180
MAX_LEGACY_CLASS, MAX_LEGACY_RETURN = 31, 7  # in point formats 0 to 5
FINEST_EXACT_SCALE = 1e-9
MAX_FIELD_NAME_BYTES, TRUNCATED_FIELD_NAME_BYTES = 31, 27  # the latter leaves room for a numeric suffix


@dataclass(frozen=True)
class PointRows:
    """A table's content. `chunks` are float64 of shape (row_count, len(fields)), and can be iterated once."""

    name: str  # of the table, for notices
    fields: Sequence[str]
    chunks: Iterable[np.ndarray]
    units: str | None  # in the form of --units
    is_cartesian: bool = False  # the coordinates are known not to be degrees
    provenance: Mapping[str, Any] = field(default_factory=dict)
    text_codes: Mapping[str, int] = field(default_factory=dict)  # complete once `chunks` is exhausted


def write_rows_as_las(rows: PointRows, destination: Path, scratch: Path | None) -> None:
    """Write `rows` in two passes, since their value ranges decide the layout. They wait in `scratch` meanwhile."""
    columns = [ColumnStatistics(name) for name in rows.fields]
    with ArrayStore(scratch, MAX_MEMORY_BYTES) as store:
        stored_chunks = []
        for chunk in filter(len, rows.chunks):
            column_values = np.ascontiguousarray(chunk.T)
            for column, values in zip(columns, column_values):
                column.add_values(values)
            stored_chunks.append(store.store_array(column_values))
        if not stored_chunks:
            raise LidarsegError("has no points")
        encoder = _RowEncoder(rows, columns)
        with destination.open("wb") as stream:
            records = (encoder.encode_chunk(chunk[:]) for chunk in stored_chunks)
            write_las(stream, encoder.layout, records, compress=False)


class _StandardColumn(NamedTuple):
    """A column that is stored in a standard field, as `(value + offset) * factor`."""

    column_index: int
    field_name: str
    offset: float = 0
    factor: float = 1


class _RowEncoder:
    """Assigns columns to LAS fields. A column that its field cannot hold exactly is also kept as `source_NAME`."""

    def __init__(self, rows: PointRows, columns: list[ColumnStatistics]) -> None:
        self._name, self._columns = rows.name, columns
        self._columns_by_field = {column.field: column for column in reversed(columns)}
        self._standard_columns: list[_StandardColumn] = []
        self._extra_names: dict[int, str] = {}  # by column index
        self._provenance = dict(rows.provenance)

        axes = [self._columns_by_field[axis] for axis in AXES]
        scales, offsets = zip(*choose_scales_and_offsets(axes))
        wkt = build_units_wkt(axes, scales[0], rows.units, rows.is_cartesian)
        self.layout = LasLayout.from_point_format(self._choose_point_format(), scales, offsets, wkt)
        for index, column in enumerate(columns):
            self._assign_column(index, column)
        if self._provenance:
            self.layout = self.layout.with_provenance(self._provenance)
        if rows.text_codes:
            texts = json.dumps({str(code): text for text, code in rows.text_codes.items()}).encode()
            texts_evlr = Vlr.from_key(TEXT_CODES_KEY, texts, "The texts of a table, as JSON")
            self.layout = replace(self.layout, evlrs=(texts_evlr,))

    def _choose_point_format(self) -> int:
        """Class 12 marks overlap only in formats 0 to 5, so a table that has it gets one of those if it fits."""
        columns = self._columns_by_field
        has_color = any(name in columns for name in ("red", "green", "blue"))
        legacy_maxima = {
            "classification": MAX_LEGACY_CLASS,
            "return_number": MAX_LEGACY_RETURN,
            "number_of_returns": MAX_LEGACY_RETURN,
            "overlap": 0,
            "nir": 0,
        }
        fits_legacy = all(columns[name].maximum <= limit for name, limit in legacy_maxima.items() if name in columns)
        if fits_legacy and "classification" in columns and columns["classification"].has_overlap_class:
            return 3 if has_color else 1
        if "nir" in columns:
            return 8
        return 7 if has_color else 6

    def _assign_column(self, index: int, column: ColumnStatistics) -> None:
        standard_fields = set(self.layout.standard_format.dimension_names)
        if column.field in AXES:
            scale = self.layout.header["scale"][AXES.index(column.field)]
            needed_scale = max(10.0**-column.decimal_count, FINEST_EXACT_SCALE)
            if scale > needed_scale and not np.isclose(scale, needed_scale, rtol=1e-3, atol=0):
                self._add_extra_field(index, f"source_{column.field}")
        elif column.field == "label":
            self._assign_labels(index, column)
        elif column.field == "scan_angle_rank" and "scan_angle" in standard_fields - self._columns_by_field.keys():
            self._add_standard_field(index, "scan_angle")
        elif column.field in standard_fields:
            self._add_standard_field(index, column.field)
        else:
            self._add_extra_field(index, column.field)

    def _assign_labels(self, index: int, column: ColumnStatistics) -> None:
        """Labels are an extra field, and also the classification if the table has none."""
        self._add_extra_field(index, "label")
        if "classification" in self._columns_by_field:
            return
        if column.is_integer_within(0, 255):
            self._standard_columns.append(_StandardColumn(index, "classification"))
            self._provenance |= OWN_LABELS_PROVENANCE
        else:
            logger.info(
                f"{self._name}: some labels are not whole numbers from 0 to 255; read them with --label-field label."
            )

    def _add_standard_field(self, index: int, field_name: str) -> None:
        column = self._columns[index]
        dimension = self.layout.standard_format.dimension_by_name(field_name)
        is_float_field = dimension.kind == laspy.DimensionKind.FloatingPoint
        is_exact = is_float_field or column.is_integer_within(dimension.min, dimension.max)
        if field_name == "scan_angle" and column.magnitude <= MAX_SCAN_ANGLE_DEGREES:  # degrees, not stored steps
            self._standard_columns.append(_StandardColumn(index, field_name, factor=1 / SCAN_ANGLE_STEP_DEGREES))
            is_exact = not column.has_missing_values
        elif is_exact or field_name == "scan_angle":
            self._standard_columns.append(_StandardColumn(index, field_name))
        elif field_name in RADIOMETRIC_FIELDS:
            self._standard_columns.append(self._rescale_radiometric_column(index, field_name))
        elif field_name == "classification":
            raise LidarsegError(
                "has a classification that is empty or not a whole number from 0 to 255; name the column label"
            )
        if not is_exact:
            self._add_extra_field(index, f"source_{column.field}")

    def _rescale_radiometric_column(self, index: int, field_name: str) -> _StandardColumn:
        """The rules are fixed, not fitted to the range, so that all tiles of a survey get the same scale."""
        column = self._columns[index]
        if column.minimum > column.maximum:  # every cell is empty
            return _StandardColumn(index, field_name)
        if column.minimum < -PTS_INTENSITY_OFFSET or column.maximum > MAX_RADIOMETRIC_VALUE:
            raise LidarsegError(
                f"has {field_name} from {column.minimum:g} to {column.maximum:g}, and LAS holds 0 to"
                f" {MAX_RADIOMETRIC_VALUE}; scale it, or give it another name with --columns"
            )
        if column.minimum < 0:
            operation, offset, factor = f"raised by {PTS_INTENSITY_OFFSET}", PTS_INTENSITY_OFFSET, 1
        elif column.maximum <= 1:
            operation, offset, factor = f"multiplied by {MAX_RADIOMETRIC_VALUE}", 0, MAX_RADIOMETRIC_VALUE
        else:
            operation, offset, factor = "rounded", 0, 1
        logger.info(f"{self._name}: {field_name} is {operation} to fit LAS; source_{field_name} has the original.")
        return _StandardColumn(index, field_name, offset, factor)

    def _add_extra_field(self, index: int, field_name: str) -> None:
        column, name = self._columns[index], self._find_unused_name(field_name)
        is_fused = any(band in self._columns_by_field for band in BAND_FIELDS.values())
        if field_name in BAND_FIELDS.values():
            dtype = "<f4" if column.fits_float32 else "<f8"
            extra = ExtraBytesDescriptor.from_dtype(name, dtype, DESCRIPTION_PREFIX + "band", BAND_NO_DATA)
        elif field_name == "channel" and is_fused and column.is_integer_within(0, 3):
            extra = ExtraBytesDescriptor.from_dtype(name, "u1", DESCRIPTION_PREFIX + "1 MIR, 2 NIR, 3 Green")
        else:
            extra = ExtraBytesDescriptor.from_dtype(
                name, "<i4" if column.is_integer_within(-(2**31), 2**31 - 1) else "<f8"
            )
        self.layout = self.layout.with_extras([extra])
        self._extra_names[index] = name

    def _find_unused_name(self, field_name: str) -> str:
        used_names = {normalize_field_name(name) for name in self.layout.field_names}
        stem = field_name.encode()[:TRUNCATED_FIELD_NAME_BYTES].decode(errors="ignore")
        name = field_name if len(field_name.encode()) <= MAX_FIELD_NAME_BYTES else stem
        suffix = 1
        while normalize_field_name(name) in used_names:
            suffix += 1
            name = f"{stem}_{suffix}"
        return name

    def encode_chunk(self, column_values: np.ndarray) -> np.ndarray:
        """Return the point records of `column_values`, float64 of shape (column_count, row_count)."""
        layout, fields = self.layout, [column.field for column in self._columns]
        records = np.zeros(column_values.shape[1], layout.dtype)
        for axis, scale, offset in zip(AXES, layout.header["scale"], layout.header["offset"]):
            records[axis.upper()] = np.rint((column_values[fields.index(axis)] - offset) / scale)
        for field_name in {"return_number", "number_of_returns"} - set(fields):
            layout.get_stored_field(records, field_name)[:] = np.ones(len(records), np.uint8)
        for index, field_name, offset, factor in self._standard_columns:
            if field_name == "gps_time":
                records[field_name] = column_values[index]
                continue
            values = np.nan_to_num((column_values[index] + offset) * factor, posinf=0, neginf=0)
            values = np.rint(values).clip(np.iinfo(np.int16).min, np.iinfo(np.uint16).max)
            layout.get_stored_field(records, field_name)[:] = values.astype(np.int32)
        for index, name in self._extra_names.items():
            values = column_values[index]
            if fields[index] in BAND_FIELDS.values():
                values = np.where(np.isnan(values), BAND_NO_DATA, values)
            layout.get_stored_field(records, name)[:] = values
        return records
