"""What runs on the program's own threads: it turns regions and steps into marks."""
