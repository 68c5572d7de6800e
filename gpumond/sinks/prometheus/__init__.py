"""The last samples, served to Prometheus. Nothing here calls the driver or waits for a disk."""
