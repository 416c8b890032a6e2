"""Readers of point tables: delimited text, `.npy` arrays and S3DIS rooms."""
