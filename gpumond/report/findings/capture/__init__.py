"""What captures show: slow kernels and their remedies, and what changed between two."""
