"""Bands and calibration."""
