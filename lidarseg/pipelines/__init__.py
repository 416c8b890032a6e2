"""Ready PDAL pipelines, run by name with `lidarseg run`."""
