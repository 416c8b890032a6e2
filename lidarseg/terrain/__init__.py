"""The terrain surface: refinement of predicted ground, triangulation, and height above ground."""
