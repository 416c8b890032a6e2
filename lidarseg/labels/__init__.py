"""Labels from point dimensions, and from vector and raster layers."""
