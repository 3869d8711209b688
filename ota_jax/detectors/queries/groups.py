"""Groups of queries, and their assignment. Arrays have the axes `[batch, layers, groups, queries]`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PyTree

from ota_jax.assignment.base import Assigner
from ota_jax.assignment.results import build_assignment_from_labels
from ota_jax.assignment.scene import make_scene
from ota_jax.assignment.structures import Assignment, Predictions, Scene, Targets
from ota_jax.core.loss_terms import LossTerms, add_prefix
from ota_jax.core.sharding import map_images


class QueryBranch(NamedTuple):
    """Query groups that have the same ground truth and loss names. Each is assigned separately."""

    predictions: Predictions
    """The predictions of each supervised layer."""
    targets: Targets
    """The batched ground truth."""
    layer_names: Sequence[str]
    """The loss prefix of each layer. The last is empty."""
    name: str = ""
    """The loss prefix. It is empty for the branch that inference uses."""
    weight: float = 1.0
    """The multiplier of the losses."""
    gt_index: Int[Array, "batch queries"] | None = None
    """Fixed labels for all layers and groups. If None, the assigner matches each of them."""

    def map_sets[T](self, function: Callable[..., T], *arguments: PyTree) -> T:
        """Apply `function(scene, *arguments)` to each image, layer and group, in one batched call.

        Args:
            function: Takes one set of queries.
            *arguments: Pytrees with the leading axes `[batch, layers, groups]`.
        """
        set_shape = self.predictions.boxes.shape[1:3]

        def map_image(targets: Targets, *arguments: PyTree) -> T:
            def apply_to_set(predictions: Predictions, *arguments: PyTree) -> T:
                return function(make_scene(predictions, targets), *arguments)

            flat = jax.tree.map(lambda x: x.reshape(math.prod(set_shape), *x.shape[2:]), arguments)
            result = jax.vmap(apply_to_set)(*flat)
            return jax.tree.map(lambda x: x.reshape(*set_shape, *x.shape[1:]), result)

        return map_images(map_image, self.targets, self.predictions, *arguments)

    def assign(self, assigner: Assigner) -> Assignment:
        """Return the assignment of each image, layer and group."""
        if self.gt_index is None:
            return self.map_sets(lambda scene: assigner(scene.predictions, scene.targets))
        return self.assign_labels(self.gt_index[:, None, None])

    def assign_labels(self, gt_index: Array) -> Assignment:
        """Return the assignment with labels that broadcast to `[batch, layers, groups, queries]`.

        A ground truth without a positive does not count as unmatched, so it is in no normalizer.
        """

        def build_assignment(scene: Scene, gt_index: Array) -> Assignment:
            no_objects = jnp.zeros_like(scene.targets.valid)
            assignment = build_assignment_from_labels(
                scene,
                gt_index,
                ambiguous=jnp.zeros(len(gt_index), bool),
                k=no_objects.astype(jnp.int32),
            )
            return assignment._replace(unmatched=no_objects)

        gt_index = jnp.broadcast_to(gt_index, self.predictions.boxes.shape[:-1])
        return self.map_sets(build_assignment, gt_index)

    def select_layers(self, indices: Sequence[int]) -> "QueryBranch":
        """Return the branch with a subset of its layers."""
        return self._replace(
            predictions=select_layers(self.predictions, indices),
            layer_names=[self.layer_names[index] for index in indices],
        )

    def name_terms(self, terms: LossTerms) -> LossTerms:
        """Split terms with the axes `[batch, layers, ...]` into `{name}_{layer name}_{term}`."""
        named_terms: LossTerms = {}
        for index, layer_name in reversed(list(enumerate(self.layer_names))):
            layer_terms = jax.tree.map(operator.itemgetter((slice(None), index)), terms)
            prefix = "_".join(filter(None, (self.name, layer_name)))
            named_terms |= add_prefix(layer_terms, prefix, self.weight) if prefix else layer_terms
        return named_terms


def select_layers[T](tree: T, indices: Sequence[int]) -> T:
    """Return some layers of a pytree with the leading axes `[batch, layers]`."""
    return jax.tree.map(lambda x: jnp.stack([x[:, index] for index in indices], axis=1), tree)


def select_final_set[T](tree: T) -> T:
    """Return the last layer of the first group, which is the one that inference uses."""
    return jax.tree.map(lambda x: x[:, -1, 0], tree)
