"""Network inputs: bands, noise flags, heights, local geometry and blocks."""
