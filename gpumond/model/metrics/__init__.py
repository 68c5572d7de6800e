"""The names and meanings of the figures that TensorBoard and Prometheus are given."""
