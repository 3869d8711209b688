"""DETR, Co-DETR and panoptic DETR."""
