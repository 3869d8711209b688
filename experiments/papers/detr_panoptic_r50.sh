#!/usr/bin/env bash
# Panoptic DETR-R50: boxes for things and stuff, then the mask head for 25 epochs of 16 images
# a batch with the rest frozen. Target on COCO val: 43.4 PQ.
# Not run: the figure is the one that the authors publish. Further flags are passed on.
# Usage: detr_panoptic_r50.sh COCO_FOLDER_OR_tfds:NAME OUT [FLAG ...]
set -e
# With no last phase, late masks never start.
ota-jax train detr-panoptic-r50 --data "$1" --out "$2/boxes" --init timm/resnet50.tv_in1k \
  --set detector.masks_late=true "${@:3}"
ota-jax train detr-panoptic-r50 --data "$1" --out "$2/masks" --init "$2/boxes" \
  --freeze '[!m]*' --batch-size 16 --set epochs=25 'schedule.drops=[0.6]' "${@:3}"
