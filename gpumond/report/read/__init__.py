"""Finding the log files, and reading them as jobs, devices and decoded records."""
