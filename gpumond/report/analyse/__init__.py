"""Summing records into an account, whose size does not depend on the length of the log."""
