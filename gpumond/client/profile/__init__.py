"""Timing modules, operators and single functions."""
