"""The entries of `data.yaml` resolve to the data set's own images."""

from pathlib import Path

from PIL import Image

import ota_jax as oj
from tests.data.layouts import write_text, write_yolo


def write_export(root: Path, stem: str, entry: str) -> None:
    for split in "train", "valid":
        (root / split / "images").mkdir(parents=True)
        (root / split / "labels").mkdir()
        Image.new("RGB", (8, 8)).save(root / split / "images" / f"{stem}.jpg")
        (root / split / "labels" / f"{stem}.txt").write_text("0 0.5 0.5 0.5 0.5")
    (root / "data.yaml").write_text(
        f"train: {entry.format('train')}\nval: {entry.format('valid')}\nnames: [cat]"
    )


def test_roboflow_entries_resolve_inside_the_export(tmp_path: Path) -> None:
    write_export(tmp_path, "old", "../{}/images")
    write_export(tmp_path / "v2", "new", "../{}/images")
    dataset = oj.open_dataset(str(tmp_path / "v2"), "val")
    assert list(map(str, dataset.image_paths)) == [str(tmp_path / "v2/valid/images/new.jpg")]


def test_declared_label_directories_select_their_images(tmp_path: Path) -> None:
    write_export(tmp_path, "1", "{}/labels")
    dataset = oj.open_dataset(str(tmp_path), "val")
    assert list(map(str, dataset.image_paths)) == [str(tmp_path / "valid/images/1.jpg")]


def list_names(dataset):
    return [record.image_info.name for record in dataset.records]


def join_issues(dataset):
    return " ".join(map(str, dataset.issues))


def test_only_the_first_fold_is_used(tmp_path):
    write_yolo(tmp_path, ["images/1.jpg", "images/2.jpg"])
    write_text(tmp_path / "classes.txt", "cat")
    for fold, (train, validation) in {"fold1": "12", "fold2": "21"}.items():
        write_text(tmp_path / fold / "train.txt", f"../images/{train}.jpg")
        write_text(tmp_path / fold / "val.txt", f"../images/{validation}.jpg")
    write_text(tmp_path / "val_fold3.txt", "images/1.jpg")
    train, validation = oj.open_training(tmp_path)
    assert (list_names(train), list_names(validation)) == (["images/1.jpg"], ["images/2.jpg"])
    assert "fold2: its lists split the same images again" in join_issues(train)
    assert "val_fold3.txt: it is ignored" in join_issues(train)


def test_cvat_exports_take_the_split_of_their_directory(tmp_path):
    for split in "train", "val":
        write_yolo(tmp_path, [f"{split}/obj_train_data/1.jpg"])
        write_text(tmp_path / split / "obj.names", "cat")
        write_text(tmp_path / split / "train.txt", "data/obj_train_data/1.jpg")
    for split, dataset in zip(("train", "val"), oj.open_training(tmp_path), strict=True):
        assert list_names(dataset) == [f"{split}/obj_train_data/1.jpg"]
        assert not dataset.issues


def test_partial_class_list_is_completed_and_conflicting_one_is_reported(tmp_path):
    write_yolo(tmp_path, ["images/train/1.jpg", "images/val/2.jpg"], "1 0.5 0.5 0.5 0.5")
    write_text(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog]")
    write_text(tmp_path / "labels/train/classes.txt", "cat")
    train = oj.open_dataset(tmp_path, "train")
    assert train[0].labels.tolist() == [1]
    assert not train.issues
    write_text(tmp_path / "labels/train/classes.txt", "dog\ncat")
    train = oj.open_dataset(tmp_path, "train")
    assert train[0].labels.tolist() == [0]
    assert "numbers the classes differently from data.yaml" in join_issues(train)


def test_unread_copy_and_unsupported_images_are_reported(tmp_path):
    for name in "original", "copy":
        write_yolo(tmp_path / name, ["images/val/1.jpg"])
    write_text(tmp_path / "original/images/val/2.heic", "")
    write_text(
        tmp_path / "copy/data.yaml", f"path: {tmp_path}/original\nval: images/val\nnames: [cat]"
    )
    issues = join_issues(oj.open_dataset(tmp_path / "copy"))
    assert "not the copy beside that file" in issues
    assert "cannot be decoded: images/val/2.heic" in issues
