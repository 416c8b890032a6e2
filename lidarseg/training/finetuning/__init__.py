"""Fine-tuning that keeps what the starting model knew: its classes, and its predictions where there are no labels."""
