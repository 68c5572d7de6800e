"""Timing a program without edits: hooks in torch, and finding the step from their events."""

from gpumond.client.auto.start import instrument

__all__ = ["instrument"]
