"""What combines the parts: the demo, the doctor and the status."""
