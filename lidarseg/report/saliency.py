"""The figure of `explain`: the prediction beside the saliency."""

from collections.abc import Sequence

from lidarseg.evaluation.sampling import PointSample
from lidarseg.report.figures import draw_map_sheet
from lidarseg.report.maps import SiteMap
from lidarseg.report.sites import find_sites
from lidarseg.schema.class_colors import assign_class_colors
from lidarseg.schema.class_map import ClassDefinition


def draw_saliency_sheet(
    sample: PointSample, classes: Sequence[ClassDefinition], class_name: str, caption: str
) -> bytes:
    """Return a PNG of the largest site of `sample`, whose `confidence` holds the saliency of `class_name`."""
    sites, _ = find_sites([sample], max_count=1)
    site = SiteMap(sites[0])
    palette = assign_class_colors(definition.code for definition in classes)
    legend = {definition.code: (definition.name, palette[definition.code]) for definition in classes}
    prediction = site.draw_classes("Prediction", site.points.predicted_codes, palette)
    return draw_map_sheet(site, [prediction, site.draw_saliency(f"Saliency: {class_name}")], legend, caption)
