"""Text for people: escaping it, formatting numbers, and laying out tables."""
