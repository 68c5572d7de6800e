"""From the events of a trace to its summary. `summary.summarize_trace` is the entry point."""
