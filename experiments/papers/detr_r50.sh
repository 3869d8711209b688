#!/usr/bin/env bash
# DETR-R50, 500 epochs of 64 images. Target on COCO val: 42.0 AP.
# Not run: the figure is the one that the authors publish. Further flags are passed on.
# Usage: detr_r50.sh COCO_FOLDER_OR_tfds:NAME OUT [FLAG ...]
exec ota-jax train detr-r50 --init timm/resnet50.tv_in1k --set epochs=500 'schedule.drops=[0.8]' --data "$1" --out "$2" "${@:3}"
