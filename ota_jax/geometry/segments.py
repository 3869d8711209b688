"""Merge a mask for each query into one map of segments."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

MIN_SEGMENT_AREA = 5
"""In pixels."""


def merge_masks(
    logits: Float[Array, "queries h w"],
    keep: Bool[Array, " queries"],
    labels: Int[Array, " queries"],
    is_stuff: Bool[Array, " queries"],
    valid_mask: Bool[Array, "height width"],
    *,
    join_stuff: bool = True,
) -> Int[Array, "height width"]:
    """Return the index of the query with the highest logit at each pixel, or -1 if there is none.

    Stuff queries of one class form one segment, under the first one's index. Segments below
    `MIN_SEGMENT_AREA` are removed, and their pixels go to the next highest logit.

    Args:
        logits: Mask logits, which are resized to the shape of `valid_mask`.
        keep: The queries that take part.
        labels: Each query's class.
        is_stuff: Whether each query's class is stuff.
        valid_mask: The pixels that are not padding.
        join_stuff: If False, reproduce the DETR authors' code, in which all but the first query of
            a stuff class count as too small, and so lose their pixels to masks of any class.
    """
    logits = jnp.asarray(logits)
    queries = jnp.arange(len(keep))
    is_same_query = queries[:, None] == queries
    is_same_segment = is_same_query | is_stuff[:, None] & (labels[:, None] == labels)

    def compute_argmax_map(keep: Array) -> Array:
        kept_queries = jnp.flatnonzero(keep, size=len(keep))

        def update_argmax(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            max_logits, argmax = state
            query = kept_queries[index]
            mask = jax.image.resize(logits[query], valid_mask.shape, "linear", antialias=False)
            return jnp.maximum(mask, max_logits), jnp.where(mask > max_logits, query, argmax)

        initial_state = jnp.full(valid_mask.shape, -jnp.inf), jnp.full(valid_mask.shape, -1)
        _, argmax = jax.lax.fori_loop(0, keep.sum(), update_argmax, initial_state)
        return jnp.where(valid_mask, argmax, -1)

    def remove_small_segments(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keep, is_small, _ = state
        is_first_iteration = ~is_small.any()
        keep = keep & ~is_small
        representative_index = jnp.where(
            join_stuff | is_first_iteration, (is_same_segment & keep).argmax(axis=1), queries
        )
        segments = jnp.append(representative_index, -1)[compute_argmax_map(keep)]
        area = jnp.bincount(segments.ravel() + 1, length=len(keep) + 1)[1:]
        if join_stuff:
            area = area[representative_index]
        return keep, keep & (area < MIN_SEGMENT_AREA), segments

    def has_small_segments(state: tuple[Array, Array, Array]) -> Array:
        _, is_small, _ = state
        return is_small.any()

    initial_state = remove_small_segments((keep, jnp.zeros_like(keep), valid_mask))
    _, _, segments = jax.lax.while_loop(has_small_segments, remove_small_segments, initial_state)
    return segments
