"""Scores against ground truth, statistics of classified files, and the audit, which needs no ground truth."""
