"""Reports: an HTML page with its maps, charts and data files, made from evaluation results."""
