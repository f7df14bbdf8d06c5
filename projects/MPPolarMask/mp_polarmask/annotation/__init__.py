"""Makes masks from boxes with SAM. `segmenter.segment_images` runs all stages."""
