"""Foundations that depend on nothing else in the package: errors, validation, threads, progress and storage."""
