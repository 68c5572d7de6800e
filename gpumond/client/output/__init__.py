"""Results as tables, files and traces."""
