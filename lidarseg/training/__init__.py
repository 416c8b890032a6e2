"""Training: the driver and loop for all networks, and the data preparation and tasks for surveys."""
