"""COCO metrics, error analysis, and statistics of annotations."""
