"""Writes detections as label images, tables, data sets, visualizations and video."""
