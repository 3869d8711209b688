"""Scores: COCO AP and panoptic quality."""
