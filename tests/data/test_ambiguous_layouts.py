"""Layouts in which several files could be an annotation's image."""

import json
from pathlib import Path

import pytest
from PIL import Image

import ota_jax as oj
from ota_jax.errors import InputError


def write_images(root: Path, names: str) -> None:
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32)).save(root / name)


def write_coco(path: Path, names: str) -> None:
    images = [
        {"id": index, "file_name": name, "height": 32, "width": 32}
        for index, name in enumerate(names.split())
    ]
    path.write_text(json.dumps({"images": images, "categories": [{"id": 1, "name": "cat"}]}))


@pytest.mark.parametrize(
    "names",
    [
        "rgb/1.png rgb/2.png depth/1.png depth/2.png depth/3.png",
        "images/a/1.png images/a/2.png images/a/3.png images/b/3.png",
        "images/1.png images/2.png images/old/3.png",
    ],
)
def test_namesake_is_refused(tmp_path: Path, names: str) -> None:
    write_images(tmp_path, names)
    write_coco(tmp_path / "a.json", "1.png 2.png 3.png")
    with pytest.raises(InputError):
        oj.open_dataset(tmp_path, "all")


def test_yolo_prefers_images_to_jpegimages(tmp_path: Path) -> None:
    write_images(tmp_path, "images/1.png JPEGImages/1.png")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/1.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "classes.txt").write_text("cat")
    paths = oj.open_dataset(tmp_path, "all").image_paths
    assert list(map(str, paths)) == [str(tmp_path / "images/1.png")]


def test_complete_file_beside_splits_reports_no_overlap(tmp_path: Path) -> None:
    write_images(tmp_path, "images/1.png images/2.png")
    write_coco(tmp_path / "annotations.json", "images/1.png images/2.png")
    write_coco(tmp_path / "train.json", "images/1.png")
    write_coco(tmp_path / "val.json", "images/2.png")
    assert not [issue for issue in oj.open_dataset(tmp_path).issues if "2.png" in issue.message]


def write_voc(root: Path, stems: str) -> None:
    (root / "Annotations").mkdir()
    for stem in stems:
        (root / f"Annotations/{stem}.xml").write_text("<annotation/>")


def list_images(root: Path, split: str) -> list[str]:
    return [Path(str(path)).name for path in oj.open_dataset(root, split).image_paths]


def test_images_of_another_split_are_refused(tmp_path: Path) -> None:
    write_images(tmp_path, "test/1.png")
    write_coco(tmp_path / "val.json", "1.png")
    with pytest.raises(InputError, match="is in another split"):
        oj.open_dataset(tmp_path)


def test_splits_may_share_one_image_directory(tmp_path: Path) -> None:
    write_images(tmp_path, "train/1.png train/2.png")
    write_coco(tmp_path / "train.json", "1.png")
    write_coco(tmp_path / "val.json", "2.png")
    assert list_images(tmp_path, "val") == ["2.png"]
    write_coco(tmp_path / "val.json", "1.png")
    with pytest.raises(InputError, match="belongs to another record"):
        oj.open_dataset(tmp_path)


def test_voc_follows_image_directories(tmp_path: Path) -> None:
    write_images(tmp_path, "train/1.png val/2.png")
    write_voc(tmp_path, "12")
    assert list_images(tmp_path, "val") == ["2.png"]


@pytest.mark.parametrize("directory", ["", "ImageSets"])
def test_voc_follows_lists_outside_main(tmp_path: Path, directory: str) -> None:
    write_images(tmp_path, "JPEGImages/1.png JPEGImages/2.png")
    write_voc(tmp_path, "12")
    (tmp_path / directory).mkdir(exist_ok=True)
    (tmp_path / directory / "train.txt").write_text("1")
    (tmp_path / directory / "val.txt").write_text("2")
    assert list_images(tmp_path, "val") == ["2.png"]


def test_unread_files_are_reported(tmp_path: Path) -> None:
    write_images(tmp_path, "JPEGImages/1.png JPEGImages/2.png JPEGImages/3.png")
    write_voc(tmp_path, "12")
    assert any("3.png" in issue.message for issue in oj.open_dataset(tmp_path, "all").issues)
    write_coco(tmp_path / "test.json", "JPEGImages/1.png")
    assert any("2.xml" in issue.message for issue in oj.open_dataset(tmp_path).issues)


def test_parent_category_with_class_name_is_dropped(tmp_path: Path) -> None:
    write_images(tmp_path, "1.png")
    path = tmp_path / "a.json"
    write_coco(path, "1.png")
    content = json.loads(path.read_text())
    content["categories"].insert(0, {"id": 0, "name": "cat"})
    path.write_text(json.dumps(content))
    assert [category.id for category in oj.open_dataset(path).classes] == [1]
