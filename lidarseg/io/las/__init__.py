"""LAS, LAZ and COPC at the level of bytes, so that everything a command does not change is preserved."""
