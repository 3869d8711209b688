import json
import re

import cv2
import numpy as np
import PIL.Image
import pytest

import ota_jax as oj
from ota_jax.data import images
from ota_jax.data.formats import files
from ota_jax.data.sources import find_splits
from tests.data import layouts

LAYOUTS = pytest.mark.parametrize(
    "layout", [layouts.create_coco_dataset, layouts.create_voc_dataset, layouts.create_yolo_dataset]
)


def assert_matches_expected_objects(root):
    for dataset, expected in zip(oj.open_training(root), layouts.OBJECTS.values(), strict=True):
        assert [item.key for item in dataset.classes] == layouts.NAMES
        for i, objects in enumerate(expected.values()):
            example = dataset[i]
            np.testing.assert_array_equal(
                np.column_stack([example.labels, example.boxes]), np.reshape(objects, (-1, 5))
            )
            assert np.abs(example.image - np.array([200, 100, 0])).max() < 4


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@LAYOUTS
def test_all_layouts_give_the_same_targets(layout, tmp_path):
    assert_matches_expected_objects(layout(tmp_path))


@LAYOUTS
def test_bom_crlf_and_letter_case_change_nothing(layout, tmp_path):
    for path in sorted(layout(tmp_path).rglob("*"), reverse=True):
        if path.is_file() and path.suffix != ".jpg":
            text = re.sub(r'(id": )(\d+)', r'\1"\2"', path.read_text()).replace(
                ">eel<", ">EEL <", 1
            )
            path.write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n\r\n").encode())
        path.rename(path.with_name(path.name.upper()))
    assert_matches_expected_objects(tmp_path)


@LAYOUTS
def test_linked_directories_are_followed(layout, tmp_path):
    (tmp_path / "links").mkdir()
    for path in layout(tmp_path / "real").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert_matches_expected_objects(tmp_path / "links")


@pytest.mark.parametrize(
    ("layout", "file", "old", "new", "message"),
    [
        (
            layouts.create_voc_dataset,
            "Annotations/c.xml",
            "<xmin>0",
            "<xmin>30",
            "c.xml, object 1: the box ends before",
        ),
        (
            layouts.create_voc_dataset,
            "Annotations/c.xml",
            "<xmin>0",
            "<xmin>?",
            "c.xml, object 1: bndbox",
        ),
        (layouts.create_voc_dataset, "Annotations/c.xml", "</object>", "", "c.xml: not valid XML"),
        (
            layouts.create_voc_dataset,
            "ImageSets/Main/val.txt",
            "d",
            "z",
            "z.xml: it is listed in val but",
        ),
        (
            layouts.create_yolo_dataset,
            "labels/train/c.txt",
            "1 ",
            "5 ",
            "c.txt, line 1: its class is not one of the 3",
        ),
        (
            layouts.create_yolo_dataset,
            "labels/train/c.txt",
            "0.125",
            "10",
            "c.txt, line 1: .* not pixels",
        ),
        (
            layouts.create_yolo_dataset,
            "labels/train/c.txt",
            "0.125",
            "nan",
            "c.txt, line 1: .* numbers",
        ),
        (
            layouts.create_coco_dataset,
            "annotations/instances_val2017.json",
            '"category_id": 56',
            '"category_id": 5',
            "annotation 0 of image 0: its class",
        ),
        (
            layouts.create_coco_dataset,
            "annotations/instances_val2017.json",
            '"image_id": 0',
            '"image_id": 9',
            "no image has that id",
        ),
        (
            layouts.create_coco_dataset,
            "annotations/instances_val2017.json",
            '"bbox"',
            '"box"',
            r"val2017.json.*bbox.*annotations\[0\]",
        ),
        (
            layouts.create_coco_dataset,
            "annotations/instances_val2017.json",
            "d.jpg",
            "z.jpg",
            "z.jpg was not found",
        ),
    ],
)
def test_error_names_file_and_record(layout, file, old, new, message, tmp_path):
    replace_in_file(layout(tmp_path) / file, old, new)
    with pytest.raises(oj.InputError, match=message):
        oj.open_training(tmp_path)


def test_corners_given_as_sizes_are_refused(tmp_path):
    path = layouts.create_coco_dataset(tmp_path) / "annotations/instances_val2017.json"
    content = json.loads(path.read_text())
    content["annotations"] = [
        item | {"bbox": [50, 20, 75, 38]} for item in content["annotations"]
    ] * 5
    path.write_text(json.dumps(content))
    with pytest.raises(oj.InputError, match="another format"):
        oj.open_dataset(path)


def test_classes_are_matched_across_splits_by_name(tmp_path):
    replace_in_file(
        layouts.create_coco_dataset(tmp_path) / "annotations/instances_val2017.json",
        '"cat"',
        '"fox"',
    )
    train, validation = oj.open_training(tmp_path)
    validation = validation.with_classes(train.classes)
    assert [item.name for item in validation.classes] == [*layouts.NAMES, "fox"]
    assert validation[0].labels.tolist() == [2] and [item.id for item in train.classes] == [
        1,
        23,
        56,
    ]


def test_without_a_validation_split_one_is_held_out(tmp_path):
    (layouts.create_coco_dataset(tmp_path) / "annotations/instances_val2017.json").unlink()
    train, validation = (
        [r.image_info.name for r in split.records] for split in oj.open_training(tmp_path)
    )
    assert sorted(train + validation) == [f"train2017/{stem}.jpg" for stem in ("a.1", "b", "c")]
    assert train
    assert validation
    assert [r.image_info.name for r in oj.open_dataset(tmp_path).records] == validation
    assert len(oj.open_dataset(tmp_path / "annotations/instances_train2017.json")) == 3


def test_training_and_scoring_agree_when_val_lies_inside_trainval(tmp_path):
    lists = layouts.create_voc_dataset(tmp_path) / "ImageSets/Main"
    (lists / "train.txt").rename(lists / "trainval.txt").write_text("a.1\nb\nc\nd\ne")
    assert (
        oj.open_dataset(tmp_path).compute_fingerprint()
        == oj.open_training(tmp_path)[1].compute_fingerprint()
    )
    assert len(oj.open_dataset(tmp_path)) == 1


def test_darknets_lists_decide_the_splits(tmp_path):
    for path in list(layouts.create_yolo_dataset(tmp_path / "old").rglob("*.*")):
        path.rename(tmp_path / path.name)
    for split, names in layouts.OBJECTS.items():
        layouts.write_text(
            tmp_path / f"{split}.txt", "\n".join(f"data/obj/{name}.jpg" for name in names)
        )
    assert_matches_expected_objects(tmp_path)


def test_an_image_is_not_confused_with_its_namesakes(tmp_path):
    layouts.write_image(layouts.create_coco_dataset(tmp_path) / "train2017/d.jpg", size=(9, 9))
    layouts.write_image(tmp_path / "annotations/panoptic_val2017/e.png")
    assert_matches_expected_objects(tmp_path)
    (tmp_path / "val2017/e.jpg").unlink()
    with pytest.raises(oj.InputError, match=r"e\.jpg was not found"):
        oj.open_dataset(tmp_path)


def test_unsupported_format_error_lists_supported_formats(tmp_path):
    layouts.write_text(tmp_path / "a.json", '{"shapes": []}')
    with pytest.raises(oj.InputError, match=r"COCO JSON, Pascal VOC XML, and YOLO"):
        oj.open_dataset(tmp_path)


def test_exif_rotation(tmp_path):
    stored, exif = np.zeros((20, 40, 3), np.uint8), PIL.Image.Exif()
    stored[:, :10], exif[274] = 255, 6
    PIL.Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    displayed = images.read_image(tmp_path / "a.jpg", (40, 20))
    assert (
        images.read_size(tmp_path / "a.jpg") == (40, 20)
        and displayed[:8].min() > 200 > displayed[12:].max()
    )
    assert images.read_image(tmp_path / "a.jpg", (20, 40))[:, :8].min() > 200
    with pytest.raises(oj.InputError, match=r"a\.jpg is 20x40 pixels, but annotated as 30x30"):
        images.read_image(tmp_path / "a.jpg", (30, 30))


@pytest.mark.parametrize("suffix", ["png", "webp", "tiff"])
def test_exif_rotation_applies_to_size_and_pixels(suffix, tmp_path):
    exif, path = PIL.Image.Exif(), tmp_path / f"a.{suffix}"
    exif[274] = 6
    PIL.Image.new("RGB", (40, 20)).save(path, exif=exif)
    assert images.read_size(path) == images.read_image(path, (40, 20)).shape[:2] == (40, 20)


def test_a_16_bit_pillow_image_is_scaled_and_not_clipped():
    assert images.convert_to_rgb(PIL.Image.fromarray(np.uint16([[90 * 257]]))).tolist() == [
        [[90] * 3]
    ]


@pytest.mark.parametrize(
    "pixels",
    [
        np.uint8([[90]]),
        np.uint16([[90 * 257]]),
        np.uint8([[[90, 90, 90, 255]]]),
        np.uint16([[[90 * 257] * 3]]),
    ],
)
def test_gray_alpha_and_16_bit_images(pixels, tmp_path):
    cv2.imwrite(tmp_path / "a.png", pixels)
    assert (
        images.read_image(tmp_path / "a.png").tolist()
        == images.convert_to_rgb(pixels).tolist()
        == [[[90] * 3]]
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_truncated_image_error_names_the_file(suffix, tmp_path):
    data = cv2.imencode(suffix, np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8))[
        1
    ].tobytes()
    (tmp_path / f"cut{suffix}").write_bytes(data[: len(data) // 2])
    with pytest.raises(oj.InputError, match=f"cut{suffix}"):
        images.read_image(tmp_path / f"cut{suffix}")


def test_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(oj.InputError, match="limit is 1,000 pixels"):
        oj.open_dataset(layouts.create_coco_dataset(tmp_path))[0]
    monkeypatch.setattr(files, "MAX_FILE_SIZE", 10)
    with pytest.raises(oj.InputError, match="limit"):
        oj.open_dataset(tmp_path)


def test_any_indexable_source():
    source = [
        (np.zeros((9, 9), np.uint8), [[1, 2, 3, 4]], [1]),
        (PIL.Image.new("RGB", (5, 7)), [], []),
    ]
    dataset = oj.Dataset.from_source(source, ["a", "b"])
    assert dataset[0].boxes.tolist() == [[1, 2, 3, 4]] and dataset[1].image.shape == (7, 5, 3)
    with pytest.raises(oj.InputError, match="item 0, object 0"):
        oj.Dataset.from_source(source, ["a"])


@pytest.mark.external
@pytest.mark.parametrize(
    ("directory", "split", "counts"),
    [
        ("bccd", "train", (205, 2805, 3)),
        ("coco2017", "val", (50, 480, 80)),
        ("coco_panoptic", "val", (8, 75, 80)),
        ("aquarium", "val", (8, 97, 7)),
        ("tool_exports/cvat_coco", "all", (100, 273, 20)),
        ("tool_exports/labelimg_voc", "all", (2, 4, 3)),
        ("tool_exports/roboflow_coco", "test", (3, 5, 1)),
    ],
)
def test_real_exports(real_data, directory, split, counts):
    dataset = find_splits(real_data / directory)[split]().validate(pixels=False)
    assert tuple(dataset.get_counts().values()) == counts
