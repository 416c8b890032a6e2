"""Fusing the three channels of a multispectral scanner into one cloud."""
