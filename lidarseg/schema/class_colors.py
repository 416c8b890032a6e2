"""The colors of classes in reports and rasters: Paul Tol's muted scheme, which color-blind readers can tell apart."""

from collections.abc import Iterable

ROAD_CODE = 11
CLASS_COLORS = {
    2: "#ddcc77",
    6: "#cc6677",
    5: "#117733",
    3: "#44aa99",
    4: "#999933",
    14: "#332288",
    9: "#88ccee",
    1: "#aa4499",
    15: "#882255",
    ROAD_CODE: "#dddddd",
    17: "#ee7733",
}
FALLBACK_COLORS = ("#222222", "#777777", "#0077bb", "#663300", "#ffccdd")


def assign_class_colors(codes: Iterable[int]) -> dict[int, str]:
    """Return a hex color for each of `codes`.

    The codes in `CLASS_COLORS` always get the same color. The others get the unused colors, in the order given.
    """
    codes = list(dict.fromkeys(codes))
    # The road's light gray is not reused, because it resembles the background of a map.
    unused_colors = [color for code, color in reversed(CLASS_COLORS.items()) if code not in (*codes, ROAD_CODE)]
    unused_colors += FALLBACK_COLORS
    other_codes = [code for code in codes if code not in CLASS_COLORS]
    other_colors = {code: unused_colors[index % len(unused_colors)] for index, code in enumerate(other_codes)}
    return {code: CLASS_COLORS.get(code) or other_colors[code] for code in codes}
