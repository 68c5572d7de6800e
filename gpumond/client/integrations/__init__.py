"""Callbacks that time a framework's training loop."""
