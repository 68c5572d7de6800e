"""The sampler: where the loop stands, how it is set up, and what it uses."""
