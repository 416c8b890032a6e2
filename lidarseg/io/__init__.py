"""Read and write clouds, models, rasters and vector layers, with their coordinate systems. Outputs are atomic."""
