"""The only code that samples hardware."""
