"""Rasters, vectors and block files that are derived from classified clouds."""
