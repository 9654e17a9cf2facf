"""Figures that explain responses. Each draws on the caller's axes, or on new ones."""

from .families import plot_drive, plot_families, plot_parameters, plot_support, plot_time_scale

__all__ = ["plot_drive", "plot_families", "plot_parameters", "plot_support", "plot_time_scale"]
