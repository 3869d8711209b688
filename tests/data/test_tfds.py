"""Real TFDS data sets, with the features of COCO and VOC, built from a few images."""

import threading

import cv2
import numpy as np
import pytest
import tensorflow_datasets as tfds

import ota_jax as oj
from ota_jax.data.coco_classes import COCO_CLASSES
from ota_jax.data.formats import tfds_index
from ota_jax.data.generated import generate_dataset
from ota_jax.runtime.storage import read_bytes
from tests.data import layouts

F = tfds.features


def prepare_dataset(root, name, config, version, features, examples):
    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name=config),)

        def _info(self):
            shared = {"image": F.Image(), "image/filename": F.Text()}
            return tfds.core.DatasetInfo(builder=self, features=F.FeaturesDict(shared | features))

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples() for split in ("train", "validation")}

        def _generate_examples(self):
            yield from enumerate(examples)

    Builder.name = name
    options = tfds.download.DownloadConfig(num_shards=min(len(examples), 2), try_download_gcs=False)
    Builder(data_dir=root, file_format="array_record").download_and_prepare(download_config=options)


def build_objects(record, **columns):
    shares = record.boxes[:, [1, 0, 3, 2]] / np.tile(record.image_info.size, 2)
    return [
        {"bbox": F.BBox(*box), "label": int(label)}
        | {name: values[i] for name, values in columns.items()}
        for i, (box, label) in enumerate(zip(shares, record.labels, strict=True))
    ]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "tfds"


@pytest.mark.parametrize(
    ("name", "config", "flag", "names"),
    [
        ("coco", "2017", "is_crowd", [each.name for each in COCO_CLASSES]),
        ("voc", "2007", "is_difficult", layouts.NAMES),
    ],
)
def test_targets_equal_the_json_readers(data_directory, tmp_path, name, config, flag, names):
    expected = oj.open_dataset(layouts.create_coco_dataset(tmp_path / "json"), "train")
    features = {
        "objects": F.Sequence(
            {"bbox": F.BBoxFeature(), "label": F.ClassLabel(names=names), flag: np.bool_}
        )
    }
    examples = [
        {
            "image": read_bytes(r.image_info.source),
            "image/filename": r.image_info.name,
            "objects": build_objects(r, **{flag: [False, True]}),
        }
        for r in expected.records
    ]
    prepare_dataset(data_directory, name, config, "1.9.0", features, examples[:1])
    prepare_dataset(data_directory, name, config, "1.10.0", features, examples)
    dataset = oj.open_dataset(f"tfds:{name}" + "/2017" * (name == "coco"))
    assert dataset.classes[-1].id == (90 if name == "coco" else 2)
    records = sorted(dataset.records, key=lambda record: record.image_info.name)
    for actual_record, expected_record in zip(records, expected.records, strict=True):
        for a, b in zip(actual_record.load()[:3], expected_record.load()[:3], strict=True):
            np.testing.assert_array_equal(a, b)
    assert records[0].crowd.tolist() == [False, True]


def test_panoptic(data_directory):
    (record,) = generate_dataset(1, 0, panoptic=True).records
    example, ids = record.load(), np.arange(len(record.labels)) * 300 + 7
    colours = np.dstack(
        [0 * example.segments, ids[example.segments] // 256, ids[example.segments] % 256]
    )
    image, mask = (
        cv2.imencode(".png", each.astype(np.uint8))[1].tobytes()
        for each in (example.image, colours)
    )
    objects = F.Sequence(
        {"bbox": F.BBoxFeature(), "label": F.ClassLabel(num_classes=133), "id": np.int64}
    )
    features = {"panoptic_image": F.Image(), "panoptic_objects": objects, "image/id": np.int64}
    row = {"image": image, "panoptic_image": mask, "image/filename": "a.png", "image/id": 9}
    prepare_dataset(
        data_directory,
        "coco",
        "2017_panoptic",
        "1.1.0",
        features,
        [row | {"panoptic_objects": build_objects(record, id=ids)}],
    )
    dataset = oj.open_dataset("tfds:coco/2017_panoptic", panoptic=True)
    np.testing.assert_array_equal(dataset[0].segments, example.segments)
    assert dataset.records[0].image_info.id == 9 and dataset.classes[-1][1:] == (200, False)


def test_unprepared_data_error_names_the_build_command(data_directory):
    with pytest.raises(oj.InputError, match="tfds build coco/2017 --file_format=array_record"):
        oj.open_dataset("tfds:coco/2017")


def prepare_voc(root, source_directory, label_offset=0):
    source = oj.open_dataset(layouts.create_coco_dataset(source_directory), "train")
    objects = F.Sequence({"bbox": F.BBoxFeature(), "label": F.ClassLabel(names=layouts.NAMES)})
    examples = [
        {
            "image": read_bytes(record.image_info.source),
            "image/filename": record.image_info.name,
            "objects": build_objects(record._replace(labels=(record.labels + label_offset) % 3)),
        }
        for record in source.records
    ]
    prepare_dataset(root, "voc", "2007", "1.0.0", {"objects": objects}, examples)


@pytest.mark.parametrize("is_writable", [True, False])
def test_second_open_reads_no_record(data_directory, tmp_path, monkeypatch, is_writable):
    prepare_voc(data_directory, tmp_path / "source")
    if not is_writable:
        (data_directory / ".ota_jax").touch()  # Blocks the directory, even for root.
    expected = oj.open_dataset("tfds:voc")
    monkeypatch.delattr(tfds_index, "parse_features")
    assert oj.open_dataset("tfds:voc").compute_fingerprint() == expected.compute_fingerprint()


def test_index_is_rebuilt_after_damage_or_new_data(data_directory, tmp_path):
    prepare_voc(data_directory, tmp_path / "source")
    labels = oj.open_dataset("tfds:voc").records[0].labels
    (index_path,) = (data_directory / ".ota_jax").iterdir()
    index_path.write_bytes(index_path.read_bytes()[:-5])
    np.testing.assert_array_equal(oj.open_dataset("tfds:voc").records[0].labels, labels)
    (data_directory / "voc").rename(tmp_path / "previous")
    prepare_voc(data_directory, tmp_path / "changed", label_offset=1)
    np.testing.assert_array_equal(oj.open_dataset("tfds:voc").records[0].labels, (labels + 1) % 3)


def test_first_pass_reads_shards_concurrently(data_directory, tmp_path, monkeypatch):
    prepare_voc(data_directory, tmp_path / "source")
    barrier = threading.Barrier(2, timeout=20)
    source_class = tfds_index.ArrayRecordDataSource

    def open_after_barrier(shards):
        barrier.wait()
        return source_class(shards)

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(tfds_index, "ArrayRecordDataSource", open_after_barrier)
    assert len(oj.open_dataset("tfds:voc")) == len(oj.open_dataset(tmp_path / "source", "train"))
