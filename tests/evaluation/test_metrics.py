import json

import hotcoco.panoptic
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from etils import epath
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ota_jax as oj
from ota_jax.data.generated import generate_dataset
from ota_jax.evaluation import average_precision, results_file
from ota_jax.evaluation.average_precision import BoxMetrics
from ota_jax.evaluation.error_analysis import analyze_errors
from ota_jax.evaluation.panoptic_file import write_segments
from ota_jax.evaluation.panoptic_quality import PanopticMetrics, count_panoptic_matches


def load_metrics(gt_path, results_path):
    dataset = oj.open_dataset(gt_path, pixels=False)
    return BoxMetrics(dataset, results_file.read_detections(epath.Path(results_path), dataset))


def write_ground_truth(directory, rng, first_id=1, format_id=int):
    """Write random ground truth with crowd regions, and return perfect detections for it."""
    image_ids = rng.permutation(50)[:6] + first_id
    category_ids = rng.permutation(50)[:3] + first_id
    image_ids[0] = category_ids[0] = max(first_id - 1, 0)
    annotations = []
    for index in range(30):
        image_id = rng.choice(image_ids[1:] if index else image_ids[:1])
        category_id = rng.choice(category_ids)
        box = rng.integers(1, 150, 4).tolist()
        annotations.append(
            {
                "id": index + first_id,
                "image_id": format_id(image_id),
                "category_id": format_id(category_id),
                "bbox": box,
                "area": box[2] * box[3],
                "iscrowd": int(index % 9 == 8),
            }
        )
    ground_truth = {
        "images": [
            {"id": format_id(value), "height": 300, "width": 300} for value in set(image_ids)
        ],
        "categories": [
            {"id": format_id(value), "name": f"class {value}"} for value in set(category_ids)
        ],
        "annotations": annotations,
    }
    (directory / "ground_truth.json").write_text(json.dumps(ground_truth))
    return [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 1.0}
        for annotation in annotations
    ]


def write_results(directory, results):
    """Write detections, and return the paths of the ground truth and the results."""
    (directory / "results.json").write_text(json.dumps(results))
    return directory / "ground_truth.json", directory / "results.json"


@hypothesis.given(seed=st.integers(0, 10**6))
def test_box_metrics_match_pycocotools(tmp_path_factory, seed):
    directory = tmp_path_factory.mktemp("metrics")
    rng = np.random.default_rng(seed)
    noisy_results = []
    for result in write_ground_truth(directory, rng) * 2:
        box = (result["bbox"] + rng.integers(0, 14, 4)).tolist()
        score = rng.integers(1, 9) / 8  # Quantized scores produce ties.
        noisy_results.append(result | {"bbox": box, "score": score})
    gt_path, results_path = write_results(directory, noisy_results)
    coco = COCO(gt_path)
    reference = COCOeval(coco, coco.loadRes(noisy_results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    summary = load_metrics(gt_path, results_path).summary()
    actual = [-1 if value is None else value for value in summary.values()]
    np.testing.assert_allclose(actual, reference.stats, atol=1e-6)


@pytest.mark.parametrize(
    ("first_id", "format_id"), [(0, int), (2**40, int), (0, str), (0, "x{}".format)]
)
def test_perfect_detections_have_ap_one_for_any_id_format(tmp_path, first_id, format_id):
    results = write_ground_truth(tmp_path, np.random.default_rng(0), first_id, format_id)
    metrics = load_metrics(*write_results(tmp_path, results))
    assert metrics.summary()["AP"] == pytest.approx(1)
    analysis = analyze_errors(metrics)
    assert analysis.precision == 1
    assert analysis.recall == 1


def test_empty_detections_have_ap_zero(tmp_path):
    write_ground_truth(tmp_path, np.random.default_rng(0))
    metrics = load_metrics(*write_results(tmp_path, []))
    assert metrics.summary()["AP"] == 0
    assert analyze_errors(metrics).false_negatives.sum() == 27


def test_detection_limit_and_error_analysis():
    boxes = np.float32([[10 * index, 0, 10 * index + 9, 9] for index in range(150)])
    source = [(np.zeros((9, 1500), np.uint8), boxes, [0] * 150)]
    dataset = oj.Dataset.from_source(source, ["a", "b"])
    scores = np.linspace(1, 0.01, 150)
    detections = oj.Detections(boxes=boxes, scores=scores, labels=np.repeat([0, 1], [140, 10]))
    assert BoxMetrics(dataset, [detections]).summary()["AR100"] == pytest.approx(100 / 150)
    analysis = analyze_errors(BoxMetrics(dataset, [detections], limit=300))
    assert analysis.threshold == scores[139]
    assert analysis.precision == 1
    assert analysis.recall == 140 / 150
    assert analysis.confusion == {(0, 0): 140, (0, -1): 10}

    # One true positive, one classification error and one localization error.
    detections = oj.Detections(
        boxes=boxes[:3] + np.array([[0], [0], [5]]),
        scores=np.float32([1, 1, 1]),
        labels=np.array([0, 1, 1]),
    )
    confusion = analyze_errors(BoxMetrics(dataset, [detections])).confusion
    assert confusion == {(0, 0): 1, (0, 1): 1, (-1, 1): 1, (0, -1): 148}


def test_metrics_are_independent_of_class_chunk_size(tmp_path, monkeypatch):
    paths = write_results(tmp_path, write_ground_truth(tmp_path, np.random.default_rng(0))[::2])
    unchunked = load_metrics(*paths)
    expected_summary = unchunked.summary()
    expected_by_class = unchunked.get_class_metrics()
    monkeypatch.setattr(average_precision, "CLASS_CHUNK_SIZE", 2)
    chunked = load_metrics(*paths)
    assert chunked.summary() == expected_summary
    assert chunked.get_class_metrics() == expected_by_class


@pytest.mark.parametrize("detection_count", [0, 1])
def test_ap_is_none_without_ground_truth(detection_count):
    dataset = oj.Dataset.from_source([(np.zeros((9, 9), np.uint8), [], [])], ["a"])
    detections = oj.Detections(
        boxes=np.float32([[0, 0, 5, 5]])[:detection_count],
        scores=np.ones(detection_count),
        labels=np.zeros(detection_count, int),
    )
    metrics = BoxMetrics(dataset, [detections])
    assert metrics.summary()["AP"] is None
    assert analyze_errors(metrics).false_positives.sum() == detection_count


@pytest.mark.external
@pytest.mark.parametrize(
    ("gt_name", "results_name", "metrics_name"),
    [
        ("coco2017", "detr_r50_val2017_results.json", "detr_r50_val2017_metrics.json"),
        (
            "eval_parity/cocoapi_fake/instances_val2014_100.json",
            "cocoapi_fake/instances_val2014_fakebbox100_results.json",
            "cocoapi_fake/metrics.json",
        ),
    ],
)
def test_box_metrics_match_reference_results(real_data, gt_name, results_name, metrics_name):
    expected = json.loads((real_data / "eval_parity" / metrics_name).read_text())
    actual = load_metrics(real_data / gt_name, real_data / "eval_parity" / results_name).summary()
    assert actual == pytest.approx({name: expected[name] for name in actual}, abs=1e-6)


def compute_panoptic_quality(dataset, predictions):
    counts = (
        count_panoptic_matches(
            gt_segments=record.image_info.segments(),
            gt_labels=record.labels,
            gt_crowd=record.crowd,
            predicted_segments=detections.segments,
            predicted_labels=detections.labels,
            class_count=len(dataset.classes),
        )
        for record, detections in zip(dataset.records, predictions, strict=True)
    )
    return PanopticMetrics(dataset.classes, sum(counts)).summary()


def make_predictions(dataset, shift):
    """Return the ground truth. A nonzero `shift` translates it and relabels the last segment."""
    predictions = []
    for record in dataset.records:
        labels = record.labels.copy()
        if shift:
            labels[-1] = labels[0]
        segments = np.roll(record.image_info.segments(), shift, (0, 1))
        predictions.append(
            oj.Detections(boxes=None, scores=np.ones(len(labels)), labels=labels, segments=segments)
        )
    return predictions


def test_ground_truth_has_panoptic_quality_one():
    dataset = generate_dataset(9, 0, panoptic=True)
    assert set(compute_panoptic_quality(dataset, make_predictions(dataset, 0)).values()) == {1}


def test_panoptic_match_counts():
    counts = count_panoptic_matches(
        gt_segments=np.array([0, 0, 0, 0, 1, 1, -1, -1]),
        gt_labels=np.array([0, 1]),
        gt_crowd=np.zeros(2, bool),
        predicted_segments=np.array([0, 0, 0, 1, 1, 2, 2, 2]),
        predicted_labels=np.array([0, 1, 0]),
        class_count=2,
    )
    assert counts.tolist() == [[0.75, 0], [1, 0], [0, 1], [0, 1]]


@pytest.mark.external
def test_panoptic_quality_matches_hotcoco(real_data, tmp_path):
    dataset = oj.open_dataset(real_data / "coco_panoptic", panoptic=True)
    assert set(compute_panoptic_quality(dataset, make_predictions(dataset, 0)).values()) == {1}
    predictions = make_predictions(dataset, 7)
    annotations = []
    for record, detections in zip(dataset.records, predictions, strict=True):
        image_id = record.image_info.id
        path = tmp_path / "results" / f"{image_id}.png"
        segments_info = write_segments(path, detections, dataset.classes)
        annotations.append(
            {"image_id": image_id, "file_name": path.name, "segments_info": segments_info}
        )
    (tmp_path / "results.json").write_text(json.dumps({"annotations": annotations}))
    gt_path = real_data / "coco_panoptic/annotations/panoptic_val2017.json"
    expected = hotcoco.panoptic.pq_compute(gt_path, tmp_path / "results.json")
    actual = compute_panoptic_quality(dataset, predictions)
    assert 0.2 < actual["PQ"] < 0.8
    for group, suffix in {"All": "", "Things": "_things", "Stuff": "_stuff"}.items():
        for name in "PQ", "SQ", "RQ":
            assert actual[name + suffix] == pytest.approx(expected[group][name.lower()], abs=1e-9)
