"""Dividing surveys into cells and jobs, and running the jobs in this process or on a cluster."""
