"""Which file each record reads, and which split it is in."""

import json
import os
import unicodedata

import cv2
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.data import images
from ota_jax.data.formats import files
from tests.data.layouts import write_coco, write_image, write_text, write_voc, write_yolo


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def get_paths(dataset, root):
    return [os.path.relpath(path, root) for path in dataset.image_paths]


def open_splits(source, root):
    return [get_paths(dataset, root) for dataset in oj.open_training(source)]


def get_messages(dataset):
    return "\n".join(map(str, dataset.issues))


def write_images(root, *names):
    for name in names:
        write_image(root / name)


@pytest.mark.parametrize(
    ("file_names", "on_disk", "expected"),
    [
        (["1.jpg", "2.jpg"], ["val/1.jpg", "val/2.jpg", "test/1.jpg"], ["val/1.jpg", "val/2.jpg"]),
        (["1.jpg", "2.jpg"], ["a/1.jpg", "b/2.jpg"], ["a/1.jpg", "b/2.jpg"]),
        (["a/1.jpg", "b/1.jpg"], ["x/a/1.jpg", "x/b/1.jpg"], ["x/a/1.jpg", "x/b/1.jpg"]),
        (["C:\\me\\a\\1.jpg", "/me/b/1.jpg"], ["a/1.jpg", "b/1.jpg"], ["a/1.jpg", "b/1.jpg"]),
        (["upload/7/1.jpg"], ["images/1.jpg"], ["images/1.jpg"]),
        (["../pics/1.jpg"], ["pics/1.jpg", "images/1.jpg"], ["pics/1.jpg"]),
        (["1.png"], ["images/1.png", "masks/1.png", "overlay/1.png"], ["images/1.png"]),
        (["1.jpg"], ["images/1.png"], ["images/1.png"]),
        (["A.jpg", "a.jpg"], ["A.jpg", "a.jpg"], ["A.jpg", "a.jpg"]),
        (["\u00e9.jpg"], ["e\u0301.jpg"], ["e\u0301.jpg"]),
    ],
)
def test_coco_names_resolve(root, file_names, on_disk, expected):
    write_images(root, *on_disk)
    write_coco(root / "annotations/val.json", file_names)
    assert get_paths(oj.open_dataset(root), root) == expected


@pytest.mark.parametrize(
    ("file_names", "on_disk", "message"),
    [
        (["1.jpg", "2.jpg"], ["val/1.jpg", "test/2.jpg"], "2.jpg was not found"),
        (["a/1.jpg", "b/2.jpg"], ["a/1.jpg", "a/2.jpg"], "b/2.jpg was not found"),
        (["/me/a/1.jpg", "/me/b/1.jpg"], ["a/1.jpg"], "b/1.jpg was not found"),
        (["/me/a/1.jpg", "/me/b/2.jpg"], ["a/1.jpg", "a/2.jpg"], "b/2.jpg was not found"),
        (["1.jpg", "2.jpg"], ["images/1.jpg", "drawn/1.jpg", "drawn/2.jpg"], None),
        (["1.jpg", "2.jpg"], ["1.jpg", "1.png", "2.png"], "2.jpg was not found"),
        (["1.jpg", "2.jpg"], ["images/1.jpg", "depth/2.png"], "2.jpg was not found"),
        (["1.jpg"], ["a/1.jpg", "b/1.jpg"], "could be a/1.jpg or b/1.jpg"),
    ],
)
def test_missing_image_is_not_replaced(root, file_names, on_disk, message):
    write_images(root, *on_disk)
    write_coco(root / "annotations/val.json", file_names)
    with pytest.raises(oj.InputError, match=message or "2.jpg was not found"):
        oj.open_dataset(root)


def test_absent_directory_is_not_replaced_by_another_split(root):
    write_images(root, "train/1.jpg")
    for split in "train", "val":
        write_coco(root / f"annotations/{split}.json", ["1.jpg"])
    with pytest.raises(oj.InputError, match=r"train/1\.jpg belongs to another record"):
        oj.open_dataset(root)


def test_voc_sets_keep_their_own_lists_and_images(root):
    for site, train, val in ("a", "1", "2"), ("b", "2", "1"):
        for stem in "12":
            write_voc(root / site / f"Annotations/{stem}.xml", f"{stem}.jpg")
            write_image(root / site / f"JPEGImages/{stem}.jpg")
        write_text(root / site / "ImageSets/Main/train.txt", train)
        write_text(root / site / "ImageSets/Main/val.txt", val)
    assert open_splits(root, root) == [
        ["a/JPEGImages/1.jpg", "b/JPEGImages/2.jpg"],
        ["a/JPEGImages/2.jpg", "b/JPEGImages/1.jpg"],
    ]
    write_voc(root / "a/Annotations/3.xml", "3.jpg")
    assert "no split lists them: a/Annotations/3.xml" in get_messages(oj.open_dataset(root))
    (root / "b/JPEGImages/1.jpg").unlink()
    with pytest.raises(oj.InputError, match=r"1\.jpg was not found"):
        oj.open_dataset(root)


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16", "big5"])
def test_voc_encoding_and_several_boxes(root, encoding):
    boxes = [[1, 2, 11, 12], [20, 5, 30, 25]]
    write_voc(root / "a.xml", "a.jpg", name="\u4eba", boxes=boxes)
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + (root / "a.xml").read_text()
    (root / "a.xml").write_bytes(text.encode(encoding))
    write_image(root / "a.jpg")
    dataset = oj.open_dataset(root, "all")
    assert dataset.classes[0].name == "\u4eba"
    assert dataset[0].boxes.tolist() == boxes


def test_xml_entity_does_not_read_a_file(root):
    write_text(root / "secret", "secret")
    write_voc(root / "a.xml", "a.jpg", name="cat&file;")
    doctype = f'<!DOCTYPE annotation [<!ENTITY file SYSTEM "file://{root}/secret">]>'
    write_text(root / "a.xml", doctype + (root / "a.xml").read_text())
    with pytest.raises(oj.InputError, match="not valid XML"):
        oj.open_dataset(root, "all")


@pytest.mark.parametrize(
    ("location", "declaration"),
    [
        ("data/data.yaml", "train: [images/val, images/x]\nval: images/train"),
        ("data/data.yaml", "train: [../images/val, ../images/x]\nval: ../images/train"),
        ("data/data.yaml", "train: [/me/images/val, /me/images/x]\nval: C:\\me\\images\\train"),
        ("data/data.yaml", "path: /me/data\ntrain: lists/a.txt\nval: lists/b.txt"),
        ("configs/a.yaml", "path: ../data\ntrain: lists/a.txt\nval: images/train"),
        ("configs/a.yaml", "path: ~/data\ntrain: [images/val, images/x]\nval: lists/b.txt"),
        ("configs/a.yaml", "train: ../data/lists/c.txt\nval: ../data/images/train"),
    ],
)
def test_declared_splits_override_directory_names(root, monkeypatch, location, declaration):
    monkeypatch.setenv("HOME", str(root.parent))
    names = ["images/val/1.jpg", "images/x/1.jpg", "images/train/1.jpg"]
    write_yolo(root, names)
    write_text(root / "lists/a.txt", "\n".join(names[:2]))
    write_text(root / "lists/b.txt", f"{root / names[2]}")
    write_text(root / "lists/c.txt", "\n".join(f"../{name}" for name in names[:2]))
    write_text(root.parent / location, f"{declaration}\nnames: [cat]")
    assert open_splits(root.parent / location, root) == [names[:2], names[2:]]
    assert all(
        dataset.get_counts()["objects"] == len(dataset)
        for dataset in oj.open_training(root.parent / location)
    )


def test_missing_training_split_does_not_train_on_validation_images(root):
    write_yolo(root, ["images/val/1.jpg", "images/val/2.jpg"])
    write_text(root / "data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    assert len(oj.open_dataset(root)) == 2
    with pytest.raises(oj.InputError, match="train names images/train, which was not found"):
        oj.open_training(root)


def test_two_different_yaml_files_need_a_choice(root):
    write_yolo(root, ["a/images/1.jpg", "b/images/1.jpg"])
    write_text(root / "fold_1.yaml", "train: a\nval: b\nnames: [cat]")
    write_text(root / "fold_2.yaml", "train: b\nval: a\nnames: [cat]")
    assert open_splits(root / "fold_2.yaml", root) == [["b/images/1.jpg"], ["a/images/1.jpg"]]
    with pytest.raises(oj.InputError, match="Name one of them"):
        oj.open_training(root)


@pytest.mark.parametrize("list_name", ["valid.txt", "autosplit_val.txt"])
def test_lists_match_by_path_and_override_directory_names(root, list_name):
    write_yolo(root, ["obj_train_data/a/1.jpg", "obj_train_data/b/1.jpg"])
    write_text(root / "obj.names", "cat")
    write_text(root / "notes.txt", "hello")
    write_text(root / "train.txt", "data/obj_train_data/a/1.jpg")
    write_text(root / list_name, "./obj_train_data/b/1.jpg")
    assert open_splits(root, root) == [["obj_train_data/a/1.jpg"], ["obj_train_data/b/1.jpg"]]


def test_each_directory_uses_its_own_class_list(root):
    for split, class_list in ("train", "cat\ndog"), ("val", "dog\ncat\neel"):
        write_yolo(root, [f"{split}/1.jpg"])
        write_text(root / split / "classes.txt", class_list)
    train, validation = oj.open_training(root)
    assert [data.classes[data[0].labels[0]].name for data in (train, validation)] == ["cat", "dog"]


@pytest.mark.parametrize("keypoints", ["0.1 0.1 0.9 0.9", "0.1 0.1 2 0.9 0.9 1"])
def test_pose_labels_give_their_box(root, keypoints):
    write_yolo(root, ["val/1.jpg"], f"0 0.5 0.5 0.25 0.5 {keypoints}")
    write_text(root / "data.yaml", f"kpt_shape: [2, {len(keypoints.split()) // 2}]\nnames: [cat]")
    assert oj.open_dataset(root)[0].boxes.tolist() == [[30, 10, 50, 30]]
    write_text(root / "data.yaml", "kpt_shape: [5, 3]\nnames: [cat]")
    with pytest.raises(oj.InputError, match=r"1\.txt, line 1: kpt_shape"):
        oj.open_dataset(root)


def test_unlabeled_directory_is_background_or_reported(root):
    write_yolo(root, ["images/val/a/1.jpg"])
    write_image(root / "images/val/negatives/1.jpg")
    write_text(root / "data.yaml", "val: images/val\nnames: [cat]")
    assert [len(record.labels) for record in oj.open_dataset(root).records] == [1, 0]
    write_text(root / "data.yaml", "names: [cat]")
    assert "left out: images/val/negatives" in get_messages(oj.open_dataset(root))


def test_links_and_depth_are_followed_or_reported(root, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_DEPTH", 3)
    write_yolo(root, ["train/images/1.jpg", "train/images/a/b/2.jpg"])
    write_yolo(tmp_path / "elsewhere", [f"images/{unicodedata.normalize('NFD', 'é')}.jpg"])
    write_text(root / "classes.txt", "cat")
    (root / "train/batch.v2").symlink_to(tmp_path / "elsewhere")
    (root / "val").symlink_to(root / "train")
    (root / "cycle").symlink_to(tmp_path)
    (root / "broken").symlink_to(tmp_path / "absent")
    dataset = oj.open_dataset(root, "train")
    assert len(dataset) == 2
    for text in "2 image(s) are in both train and val", "depth limit", "a cycle", "broken link":
        assert text in get_messages(dataset)


def test_coco_variants(root):
    write_images(root, "1.jpg")
    path = write_coco(root / "val.json", ["1.jpg"], iscrowd=0.0, attributes={"rotation": 90})
    content = json.loads(path.read_text())
    content["images"][0] |= {"width": None, "height": None}
    path.write_text(json.dumps(content))
    dataset = oj.open_dataset(root)
    assert dataset[0].boxes.tolist() == [[15, 5, 25, 25]]
    assert "rotated" in get_messages(dataset)
    write_coco(path, ["1.jpg"], iscrowd=1.0)
    assert "all 1 objects are marked as crowd" in get_messages(oj.open_dataset(root))


def test_narrow_16_bit_range_is_reported_once(tmp_path, capsys):
    images._has_warned_about_range.clear()
    for name, values in ("wide", [0, 60_000]), ("narrow", [51_400, 52_100]), ("next", [1, 2]):
        cv2.imwrite(tmp_path / f"{name}.png", np.uint16([values]))
        images.read_image(tmp_path / f"{name}.png")
    (line,) = capsys.readouterr().err.splitlines()
    assert "narrow.png: this 16-bit image uses only the values 51400 to 52100" in line


@hypothesis.given(st.integers(0, 10**6), st.sets(st.integers(0, 199), max_size=40))
def test_hold_out_of_an_image_does_not_depend_on_the_others(offset, removed):
    dataset = oj.Dataset.from_source([(np.zeros((2, 2), np.uint8), [], [])] * 200, ["cat"])
    for index, record in enumerate(dataset.records):
        info = record.image_info._replace(name=f"{offset + index}.jpg")
        dataset.records[index] = record._replace(image_info=info)
    subset = dataset.select(index not in removed for index in range(200))
    before, after = ({r.image_info.id for r in d.hold_out()[1].records} for d in (dataset, subset))
    assert after == before - removed
    assert 15 < len(before) < 70
