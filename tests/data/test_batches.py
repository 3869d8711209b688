import subprocess
import sys

import cv2
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.data.generated import generate_dataset
from ota_jax.data.loaders.mosaic import MosaicLoader
from ota_jax.data.transforms import pixels
from ota_jax.data.transforms.augmentation import ScaleAndCrop
from ota_jax.data.transforms.mosaic import Mosaic
from ota_jax.geometry.resizing import Resize

DATASET = generate_dataset(40, 0, panoptic=True)


def make_loader(augmentation=Mosaic(), **overrides):
    fields = dict(dataset=DATASET, resize=Resize(64, 64), batch_size=4, slots=50)
    return augmentation.create_loader(**fields | overrides)


def are_trees_equal(first, second):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, first, second)))


@pytest.mark.parametrize("augmentation", [Mosaic(), ScaleAndCrop(crop=0.5)])
def test_batch_depends_only_on_seed_and_step(augmentation):
    expected = make_loader(augmentation)[7]
    shards = [make_loader(augmentation, host_index=host, host_count=2)[7] for host in range(2)]
    assert are_trees_equal(expected, jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards))
    assert are_trees_equal(list(make_loader(augmentation).stream(6, 8))[1:], [expected])
    assert not are_trees_equal(expected, make_loader(augmentation, seed=1)[7])
    assert not are_trees_equal(expected, make_loader(augmentation)[8])


def test_import_preserves_opencv_thread_count():
    script = (
        "import cv2; cv2.setNumThreads(3); import ota_jax.data.images; "
        "assert cv2.getNumThreads() == 3"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_overlapping_streams_restore_opencv_thread_count(monkeypatch):
    calls = []
    monkeypatch.setattr(cv2, "getNumThreads", lambda: 3)
    monkeypatch.setattr(cv2, "setNumThreads", calls.append)
    first = make_loader(ScaleAndCrop()).stream(0, 2)
    second = make_loader(ScaleAndCrop()).stream(0, 2)
    next(first)
    next(second)
    first.close()
    assert calls == [0]
    second.close()
    assert calls == [0, 3]


def test_mosaics_decode_each_image_once(monkeypatch):
    decoded_indices = []
    load_example = MosaicLoader.load_example

    def record_and_load(loader, index):
        decoded_indices.append(index)
        return load_example(loader, index)

    monkeypatch.setattr(MosaicLoader, "load_example", record_and_load)
    loader = make_loader()
    assert len(list(loader.assemble_batches(map(loader.read_step, range(31)), 0))) == 20
    assert len(decoded_indices) == 31 * 4


def test_each_epoch_contains_every_image_once():
    loader = make_loader(batch_size=3)
    epochs = np.concatenate([loader.get_dataset_indices(step) for step in range(80)]).reshape(6, 40)
    assert (np.sort(epochs) == np.arange(40)).all()
    assert (epochs[0] != epochs[1]).any()


def test_dropped_objects_are_counted():
    full_batch, _ = make_loader()[0]
    truncated_batch, dropped_counts = make_loader(slots=2)[0]
    expected = full_batch.targets.valid.sum() - truncated_batch.targets.valid.sum()
    assert dropped_counts.sum() > 0
    assert dropped_counts.sum() == expected


def make_red_box_dataset():
    source = []
    for x, y in np.random.default_rng(0).integers(0, 30, (20, 2)):
        image = np.zeros((60 + x, 100 - y, 3), np.uint8)
        image[y : y + 30, x : x + 40, 0] = 255
        source.append((image, [[x, y, x + 40, y + 30]], [1]))
    return oj.Dataset.from_source(source, ["none", "red"])


@pytest.mark.parametrize(
    ("augmentation", "objects_fill_boxes"),
    [
        (Mosaic(degrees=0, shear=0, hsv=(0, 0, 0), zoom=(0.6, 1.5), mosaic=0.8, mixup=0.6), True),
        (Mosaic(hsv=(0, 0, 0), zoom=(0.6, 1.5)), False),  # A rotated object does not fill its box.
        (ScaleAndCrop(crop=1.0), True),
    ],
)
@hypothesis.given(seed=st.integers(0, 10**6))
def test_boxes_stay_aligned_with_pixels(augmentation, objects_fill_boxes, seed):
    dataset = make_red_box_dataset()
    loader = make_loader(augmentation, dataset=dataset, resize=Resize(96, 128), seed=seed)
    batch, _ = jax.device_get(loader[0])
    targets = batch.targets
    for row, image in enumerate(batch.images):
        height, width = targets.image_size[row].astype(int)
        assert (image[height:] == 114).all()
        assert (image[:, width:] == 114).all()
        redness = image[:height, :width, 0].astype(int) - image[:height, :width, 1]
        y, x = np.indices(redness.shape) + 0.5
        x1, y1, x2, y2 = targets.boxes[row, targets.valid[row]].T[..., None, None]
        boundary_distance = np.minimum(np.minimum(x - x1, x2 - x), np.minimum(y - y1, y2 - y))
        boundary_distance = boundary_distance.max(axis=0, initial=-9)
        # Erosion removes thin objects, whose boxes the augmentation drops.
        red_mask = cv2.erode(np.uint8(redness > 30), np.ones((3, 3)), borderValue=0)
        assert not red_mask[boundary_distance < -1].any()
        if objects_fill_boxes:
            assert (redness[boundary_distance > 2] > 100).all()
    assert (targets.labels[targets.valid] == 1).all()
    assert (targets.boxes[targets.valid, 2:] > targets.boxes[targets.valid, :2]).all()


def test_final_phase_disables_mosaic_and_mixup():
    loader = make_loader(
        Mosaic(flip=0, hsv=(0, 0, 0)), resize=Resize(128, 128), final_phase_start=3
    )
    batch, _ = jax.device_get(loader[3])
    records = [DATASET.records[index] for index in loader.get_dataset_indices(3)]
    for image, boxes, valid, record in zip(
        batch.images, batch.targets.boxes, batch.targets.valid, records, strict=True
    ):
        np.testing.assert_array_equal(image, record.load().image)
        np.testing.assert_array_equal(boxes[valid], record.boxes)
    mosaic_batch, _ = loader[2]
    source_count = sum(len(DATASET.records[index].boxes) for index in loader.get_dataset_indices(2))
    assert mosaic_batch.targets.valid.sum() > source_count


@hypothesis.given(shift=st.tuples(st.integers(-5, 5), st.integers(-30, 30), st.integers(-30, 30)))
def test_hsv_shift_matches_opencv(shift):
    image = np.random.default_rng(0).integers(0, 256, (20, 20, 3)).astype(np.float32)
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV) + np.float32(shift) * np.float32([2, 1 / 255, 1])
    hsv[..., 0] %= 360
    expected = cv2.cvtColor(hsv.clip(0, np.float32([360, 1, 255])), cv2.COLOR_HSV2RGB)
    actual = jax.jit(pixels.shift_hsv)(list(image.transpose(2, 0, 1)), np.float32(shift))
    np.testing.assert_allclose(np.dstack(actual), expected, atol=0.01)


def test_crop_keeps_segments_aligned_with_boxes():
    for step in range(5):
        batch, _ = make_loader(ScaleAndCrop(crop=1.0), slots=10)[step]
        for segments, boxes, valid in zip(
            batch.segments, batch.targets.boxes, batch.targets.valid, strict=True
        ):
            assert set(np.unique(segments)) - {-1} == set(np.flatnonzero(valid))
            y, x = np.nonzero(segments >= 0)
            distances = oj.boxes.compute_boundary_distance(np.c_[x, y] + 0.5, boxes[segments[y, x]])
            assert distances.min() > -1


def test_aspect_ratio_bucketing_limits_shapes_and_padding():
    sizes = [(48, 64), (64, 48), (43, 64), (64, 64), (48, 64), (36, 64)] * 5
    source = [(np.zeros(size, np.uint8), [], []) for size in sizes]
    recipe = oj.recipe("detr-r50").set("batch_size", 2)
    loader = recipe.create_loader(oj.Dataset.from_source(source, ["a"]))
    batches = [loader[step][0] for step in range(64)]
    assert len({batch.images.shape for batch in batches}) <= 21
    unpadded_fractions = [
        batch.targets.image_size.prod(axis=1).mean() / batch.images[0, ..., 0].size
        for batch in batches
    ]
    assert np.mean(unpadded_fractions) > 0.85


def test_generated_dataset_statistics():
    records = oj.open_dataset("generated").records
    sides = np.concatenate([record.boxes[:, 2:] - record.boxes[:, :2] for record in records])
    assert len(records) == 200
    assert {len(record.boxes) for record in records} == set(range(1, 9))
    assert sides.min() == 12
    assert sides.max() == 64
    has_overlap = []
    for record in records:
        top_left = np.maximum(record.boxes[:, None, :2], record.boxes[:, :2])
        bottom_right = np.minimum(record.boxes[:, None, 2:], record.boxes[:, 2:])
        has_overlap.extend((bottom_right > top_left).all(axis=2).sum(axis=1) > 1)
    assert 0.25 < np.mean(has_overlap) < 0.4
