"""Findings: suspect points grouped into ranked polygons. `audit` and the error layer of `evaluate` share them.

`window` holds the points of one cell, `grouping` turns a detector's points into fragments, and `ranking` merges the
fragments of all cells into findings.
"""
