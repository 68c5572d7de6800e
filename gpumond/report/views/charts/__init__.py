"""The findings, the steps and the hardware on one time axis, as a figure for plotly.js."""

from gpumond.report.views.charts.plotting import figure

__all__ = ["figure"]
