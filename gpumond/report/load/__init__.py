"""Reading logs into sums and sketches whose size does not depend on the length of the log."""
