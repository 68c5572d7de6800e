"""A rank's training steps: their sums, their mean, and how they change over time."""
