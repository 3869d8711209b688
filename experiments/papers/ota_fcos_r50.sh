#!/usr/bin/env bash
# OTA on FCOS R50, 90,000 steps of 16 images. Target on COCO val: 40.7 AP.
# Not run: the figure is the one that the authors publish. Further flags are passed on.
# Usage: ota_fcos_r50.sh COCO_FOLDER_OR_tfds:NAME OUT [FLAG ...]
exec ota-jax train ota-fcos-r50 --steps 90000 --init timm/resnet50.tv_in1k --data "$1" --out "$2" "${@:3}"
