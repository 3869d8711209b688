#!/usr/bin/env bash
# YOLOX-s with the 2021 SimOTA, 300 epochs. Target on COCO val: 40.5 AP.
# Not run: the figure is the one that the authors publish. Further flags are passed on.
# Usage: yolox_s.sh COCO_FOLDER_OR_tfds:NAME OUT [FLAG ...]
exec ota-jax train yolox-s --assigner simota-paper --set slots=120 --data "$1" --out "$2" "${@:3}"
