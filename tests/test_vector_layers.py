"""The writer of GeoPackage and GeoJSON layers."""

from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import shapely

from lidarseg.core.errors import FileError
from lidarseg.io.vector_layers import VectorLayer, write_vector_layers

POINTS = shapely.points([(500_000, 4_800_000), (500_001, 4_800_001)])


@pytest.mark.parametrize("name", ["out.gpkg", "out.geojson"])
def test_attributes_and_nulls_round_trip(name):
    attributes = {"kind": ["étang", '"a"'], "code": np.ma.array([6, 0], mask=[False, True]), "size": [np.nan, 1.5]}
    write_vector_layers(Path(name), [VectorLayer("points", "Point", POINTS, attributes)], "EPSG:32617")
    metadata, _, wkb, (kinds, codes, sizes) = pyogrio.raw.read(name, layer="points")
    assert metadata["crs"] == "EPSG:32617"
    assert metadata["dtypes"][1].startswith("int")
    assert shapely.equals(shapely.from_wkb(wkb), POINTS).all()
    assert kinds.tolist() == attributes["kind"]
    np.testing.assert_array_equal([codes, sizes], [[6, np.nan], [np.nan, 1.5]])


def test_layers_keep_their_own_crs_and_existing_files_stay():
    layers = [VectorLayer("first", "Point", POINTS, {}), VectorLayer("second", "Point", POINTS, {}, "EPSG:32618")]
    write_vector_layers(Path("out.gpkg"), layers, "EPSG:32617")
    with pytest.raises(FileError):
        write_vector_layers(Path("out.gpkg"), layers[:1], "")
    assert [pyogrio.read_info("out.gpkg", layer=layer.name)["crs"] for layer in layers] == ["EPSG:32617", "EPSG:32618"]
    assert [path.name for path in Path().iterdir()] == ["out.gpkg"]
