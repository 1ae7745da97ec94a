"""Scores segmentations as the BraTS challenges do."""
