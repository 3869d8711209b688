"""The FPN components that FCOS, RetinaNet and Faster R-CNN share."""
