"""The long-running monitor: its settings, its supervision of sources, and its lifecycle."""
