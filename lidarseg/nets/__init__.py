"""The networks, to be read beside the papers."""
