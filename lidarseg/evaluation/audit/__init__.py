"""Checks of classified clouds that need no ground truth.

`jobs` runs the model and then `detection` on each cell, which calls one detector module for each kind of finding.
`results` removes what the producer's `conventions` explain, and ranks the rest.
"""
