"""Labeled, simulated airborne surveys."""
