import fnmatch
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest

import ota_jax as oj
from ota_jax.training.initialization import initialize_weights
from ota_jax.training.step import Trainer, get_inference_weights
from tests.scenes import make_tiny_data, make_tiny_recipe

FAMILIES = "yolox-mini", "fcos-mini", "retinanet-mini", "faster-rcnn-mini", "detr-mini"
QUERY_ASSIGNERS = {"hungarian", "sinkhorn"}
TRAINED_ASSIGNERS = "hungarian", "yolov8", "auto-assign", "soft-ota"
"""One for each form of labels. All assigners are traced in every dense family."""
ROI_ASSIGNERS = {
    "ota",
    "simota",
    "simota-paper",
    "max-iou",
    "atss",
    "paa",
    "task-aligned",
    "dynamic-soft-label",
    "yolov8",
    "exact-ota",
    "fused-gw",
}


def create_trainer(recipe):
    data, _ = make_tiny_data(recipe.detector.panoptic)
    recipe = recipe.resolve_for_dataset(data)
    trainer = Trainer(recipe)
    state = jax.jit(trainer.init_state)(initialize_weights(recipe, data.classes, print), 0)
    return trainer, state, recipe.create_loader(data)[0][0]


def trace_gradient(recipe):
    data, _ = make_tiny_data(recipe.detector.panoptic)
    trainer = Trainer(recipe.set("slots", 12).resolve_for_dataset(data))
    state = jax.eval_shape(trainer.init_state, trainer.recipe.detector.get_weight_shapes(), 0)
    _, output = jax.eval_shape(
        trainer.compute_gradient, state, trainer.recipe.create_loader(data)[0][0]
    )
    assert output.terms


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), list(product(FAMILIES, oj.ASSIGNERS)))
def test_every_pair_traces_or_is_refused_with_a_reason(family, name):
    if family == "detr-mini" and name not in QUERY_ASSIGNERS:
        with pytest.raises(oj.InputError, match="no NMS"):
            make_tiny_recipe(family, name)
        # A collaborator's head is that of fcos-mini, which is traced with every assigner.
        if name in ("ota", "simota", *TRAINED_ASSIGNERS):
            trace_gradient(
                make_tiny_recipe(
                    family, detector__collaborators=[name], detector__transformer__decoder_layers=1
                )
            )
    elif (family, name) == ("faster-rcnn-mini", "auto-assign"):
        with pytest.raises(oj.InputError, match="no labels"):
            make_tiny_recipe(family, name)
    elif family == "faster-rcnn-mini" and name not in ROI_ASSIGNERS:
        trace_gradient(make_tiny_recipe(family, name))
        with pytest.raises(oj.InputError, match="second stage"):
            trace_gradient(make_tiny_recipe(family, name, detector__stage="second"))
    else:
        trace_gradient(
            make_tiny_recipe(
                family, name, **{"detector__stage": "both"} if "rcnn" in family else {}
            )
        )


def test_softmax_cost_on_sigmoid_head_is_refused():
    with pytest.raises(oj.InputError, match="reads class logits as a softmax"):
        trace_gradient(replace(make_tiny_recipe(), assigner=oj.Hungarian()))


@pytest.mark.parametrize(
    "recipe",
    [
        *(pytest.param(make_tiny_recipe("fcos-mini", name), id=name) for name in TRAINED_ASSIGNERS),
        pytest.param(
            make_tiny_recipe("retinanet-mini", "yolov7", detector__auxiliary=True), id="auxiliary"
        ),
        pytest.param(
            make_tiny_recipe("faster-rcnn-mini", "ota", detector__stage="second"), id="regions"
        ),
        pytest.param(
            make_tiny_recipe("co-detr-mini", "sinkhorn", precision="bfloat16"), id="co-detr"
        ),
        pytest.param(make_tiny_recipe("deim-mini", detector__decoder__layers=1), id="deim"),
    ],
)
@pytest.mark.slow
def test_training_reduces_loss_and_handles_empty_batch(recipe):
    trainer, state, batch = create_trainer(recipe.set("steps", 60).set("slots", 8))
    step, losses = jax.jit(trainer.step), []
    for _ in range(60):
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
    assert losses[-1] < 0.9 * losses[0] and metrics["positives"] > 0.5
    state, metrics = step(
        state, batch._replace(targets=batch.targets._replace(valid=batch.targets.crowd))
    )
    assert not state.skipped and not metrics["positives"]
    detector = trainer.recipe.detector
    assert (
        get_inference_weights(state, detector).keys()
        == detector.for_inference().get_weight_shapes().keys()
    )


@pytest.mark.slow
def test_accumulation_and_checkpointing_preserve_the_gradient():
    trainer, state, batch = create_trainer(make_tiny_recipe("fcos-mini", "atss"))
    batch.targets.valid[::2, 1:] = False
    assert 2 * batch.targets.valid[::2].sum() < batch.targets.valid[1::2].sum()
    reference, _ = jax.jit(trainer.compute_gradient)(state, batch)
    accumulated, _ = jax.jit(
        Trainer(trainer.recipe.set("accumulate", 2), rematerialize=True).compute_gradient
    )(state, batch)
    for name, expected in reference.items():
        np.testing.assert_allclose(
            accumulated[name], expected, atol=1e-4 * np.abs(expected).max() + 1e-7
        )


def test_a_non_finite_step_changes_nothing_and_is_counted():
    trainer, state, batch = create_trainer(
        make_tiny_recipe("fcos-mini", "fcos", average=0.9, freeze=["backbone.conv0"])
    )
    step, images = jax.jit(trainer.step), batch.images.astype(np.float32)
    corrupted = images.copy()
    corrupted[2] = np.nan
    after, _ = step(state, batch._replace(images=corrupted))
    assert (after.step, after.skipped, after.skipped_in_a_row) == (1, 1, 1)
    jax.tree.map(np.testing.assert_array_equal, after[2:6], state[2:6])
    after, _ = step(after, batch._replace(images=images))
    initial_weights = get_inference_weights(state, trainer.recipe.detector)
    updated_names = {
        name
        for name, value in get_inference_weights(after, trainer.recipe.detector).items()
        if (value != initial_weights[name]).any()
    }
    assert (after.skipped, after.skipped_in_a_row) == (1, 0)
    assert (
        "params.backbone.conv1a.kernel" in updated_names
        and "params.backbone.conv0.kernel" not in updated_names
    )


def test_frozen_layers_keep_their_batch_statistics():
    data, _ = make_tiny_data()
    trainer = Trainer(make_tiny_recipe("yolox-mini", freeze=["backbone"]).resolve_for_dataset(data))
    state = jax.eval_shape(trainer.init_state, trainer.recipe.detector.get_weight_shapes(), 0)
    gradient, output = jax.eval_shape(
        trainer.compute_gradient, state, trainer.recipe.create_loader(data)[0][0]
    )
    assert {name.split(".")[1] for name in (*gradient, *output.batch_statistics)} == {"head"}


@pytest.mark.slow
def test_only_frozen_layers_normalize_with_their_running_statistics():
    trainer, state, batch = create_trainer(make_tiny_recipe("yolox-mini", freeze=["backbone"]))
    compute_loss = jax.jit(
        lambda state: oj.total_loss(trainer.compute_gradient(state, batch)[1].terms)
    )

    def shift_running_means(layer):
        names = fnmatch.filter(state.fixed, f"batch_stats.{layer}.*.mean")
        assert names
        return state._replace(fixed=state.fixed | {name: state.fixed[name] - 1 for name in names})

    loss = float(compute_loss(state))
    assert np.isfinite(loss)
    assert float(compute_loss(shift_running_means("head"))) == loss
    assert abs(float(compute_loss(shift_running_means("backbone"))) - loss) > 1e-3


def test_yolox_schedule():
    schedule = oj.recipe("yolox-s").schedule
    multipliers = [
        float(schedule(step - 1, 300_000)) for step in (2_500, 5_000, 145_000, 285_000, 300_000)
    ]
    assert multipliers == pytest.approx([0.25, 1, 0.525, 0.05, 0.05], rel=1e-4)
    assert schedule.get_last_phase_start(300_000) == 284_000


def test_any_setting_can_be_set_by_its_listed_name():
    recipe = (
        oj.recipe("detr-r50")
        .set("assigner.cost.parts.1.weight", "2")
        .set("detector.loss.l1_weight", 0)
    )
    assert (
        recipe.assigner.cost.terms[1].weight
        == recipe.settings()["assigner.cost.parts.1.weight"]
        == 2.0
    )
    assert (
        oj.recipe("fcos-mini").set("assigner.solver.epsilon", "1e-2").assigner.solver.epsilon
        == 0.01
    )
    for name, value, message in (
        ("optimizer.rat", 1, "Did you mean 'rate'"),
        ("steps", "many", "Expected `int"),
        ("average", 5, r"must be in \[0, 1\)"),
        ("augmentation.scales", [], "above 0"),
    ):
        with pytest.raises(oj.InputError, match=message):
            recipe.set(name, value)
