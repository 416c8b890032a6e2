"""PDAL pipelines in which lidarseg's stages mix with PDAL's. `run` and `arrays` are the public modules."""
