"""The log directory: the only code that knows the format in docs/log-format.md."""
