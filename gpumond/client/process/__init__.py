"""The process: its job and rank, its memory, what its children inherit, and how it ends."""
