"""One small data set, written as each tool would write it."""

import json

import numpy as np
import PIL.Image

NAMES = ["cat", "dog", "eel"]
SIZE = 40, 80
OBJECTS = {
    "train": {"a.1": [(0, 10, 5, 30, 25), (2, 40, 10, 80, 40)], "b": [], "c": [(1, 0, 0, 20, 10)]},
    "val": {"d": [(2, 20, 10, 60, 30)], "e": [(1, 5, 5, 25, 35)]},
}


def write_image(path, size=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.full((*size, 3), (200, 100, 0), np.uint8)).save(path)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def create_coco_dataset(root):
    ids = [1, 23, 56]
    for split, images in OBJECTS.items():
        content = {"categories": [{"id": i, "name": n} for i, n in zip(ids, NAMES, strict=True)]}
        content |= {"images": [], "annotations": []}
        for number, (name, objects) in enumerate(images.items()):
            write_image(root / f"{split}2017" / f"{name}.jpg")
            content["images"].append(
                {"id": number, "file_name": f"{name}.jpg", "height": 40, "width": 80}
            )
            for label, x1, y1, x2, y2 in objects:
                box, count = [x1, y1, x2 - x1, y2 - y1], len(content["annotations"])
                content["annotations"].append(
                    {"id": count, "image_id": number, "category_id": ids[label], "bbox": box}
                )
        write_text(
            root / "annotations" / f"instances_{split}2017.json", json.dumps(content, indent=1)
        )
    return root


def create_voc_dataset(root):
    for split, images in OBJECTS.items():
        write_text(root / "ImageSets/Main" / f"{split}.txt", "\n".join(images))
        for name, objects in images.items():
            write_image(root / "JPEGImages" / f"{name}.jpg")
            lines = [
                f"<filename>{name}.jpg</filename>",
                "<size><width>80</width><height>40</height></size>",
            ]
            for label, *box in objects:
                corners = "".join(
                    f"<{k}>{v}</{k}>"
                    for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
                )
                lines.append(
                    f"<object><name>{NAMES[label]}</name><bndbox>{corners}</bndbox></object>"
                )
            write_text(
                root / "Annotations" / f"{name}.xml",
                "\n".join(["<annotation>", *lines, "</annotation>"]),
            )
    return root


def create_yolo_dataset(root):
    write_text(root / "data.yaml", f"train: /elsewhere/train\nnames: {NAMES}\n")
    for split, images in OBJECTS.items():
        for name, objects in images.items():
            write_image(root / "images" / split / f"{name}.jpg")
            lines = [
                f"{k} {(a + c) / 160} {(b + d) / 80} {(c - a) / 80} {(d - b) / 40}"
                for k, a, b, c, d in objects
            ]
            if lines:
                write_text(root / "labels" / split / f"{name}.txt", "\n".join(lines))
    return root


def write_coco(path, file_names, **object_fields):
    """Write a file with one 20 x 10 cat in each image."""
    content = {
        "categories": [{"id": 1, "name": "cat"}],
        "images": [
            {"id": index, "file_name": name, "height": SIZE[0], "width": SIZE[1]}
            for index, name in enumerate(file_names)
        ],
        "annotations": [
            {"id": index, "image_id": index, "category_id": 1, "bbox": [10, 10, 20, 10]}
            | object_fields
            for index in range(len(file_names))
        ],
    }
    write_text(path, json.dumps(content))
    return path


def write_voc(path, file_name, name="cat", boxes=((10, 10, 30, 20),)):
    template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    body = "".join(template.format(*box) for box in boxes)
    header = f"<annotation><filename>{file_name}</filename>"
    write_text(path, f"{header}<object><name>{name}</name>{body}</object></annotation>")


def write_yolo(root, image_names, line="0 0.5 0.5 0.25 0.5"):
    for name in image_names:
        write_image(root / name)
        write_text((root / name.replace("images/", "labels/")).with_suffix(".txt"), line)
