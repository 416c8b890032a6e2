"""The `[augment]` table of a training configuration."""

from dataclasses import astuple, dataclass

from lidarseg.core.validation import require_condition


@dataclass(frozen=True)
class AugmentationSettings:
    """Each value is the fraction of windows or blocks that get the change. The names are TOML keys.

    Changes that add points of an ASPRS class are off by default, and are skipped if the model lacks that class.
    """

    thin: float = 0.4  # lower point densities, and fewer returns through vegetation
    warp: float = 0.4  # hills, slopes and steps under the whole window
    strays: float = 0.1  # noise points below and above the surface
    hide: float = 0.25  # returns, intensity or both are missing
    hide_band: float = 0.05  # each other band is missing
    halls: float = 0.0  # roofs of class 6 up to 500 m wide, greenhouses, and solar panels of class 1
    wires: float = 0.0  # wires of class 14 on poles, or on towers of class 15
    cliffs: float = 0.0  # cliffs, quarries, mesas and bare ground
    forests: float = 0.0  # a closed canopy of class 5 over thinned ground
    lakes: float = 0.0  # lakes, rivers and coasts of class 9, and dry basins
    bridges: float = 0.0  # decks of class 17, and embankments
    terraces: float = 0.0  # a hillside with level lots and retaining walls
    gardens: float = 0.0  # small houses of class 6, also under trees, and hedges and dense shrubs of class 5
    early_scanner: float = 0.0  # a coarse scan pattern, without returns or bands
    extend: float = 0.0  # the surroundings are mirrored, so that a small tile looks like part of a large survey

    def __post_init__(self) -> None:
        require_condition(all(0 <= value <= 1 for value in astuple(self)), "each value in 'augment' must be 0 to 1")
