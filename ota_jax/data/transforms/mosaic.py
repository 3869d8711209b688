"""YOLOX's mosaic and mixup augmentation in JAX. It runs on the device, so the host only decodes.

Each output pixel is mapped through the inverse of the flip, the affine warp and the tiling to its
source image, so there are no intermediate images. Points and extents are (x, y) in this module.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ota_jax.assignment.structures import Batch, Targets
from ota_jax.data.images import PAD_VALUE
from ota_jax.data.transforms import pixels
from ota_jax.data.transforms.augmentation import Augmentation
from ota_jax.data.transforms.boxes import clip_boxes, exceeds_min_side, flip_boxes
from ota_jax.geometry.resizing import Size

if TYPE_CHECKING:
    from ota_jax.data.loaders.base import BatchLoader

type Point = Float[Array, " 2"]

TILE_COUNT = 4
IS_BEFORE_CENTER = np.array([[1, 1], [0, 1], [1, 0], [0, 0]], np.float32)
"""For each tile, whether it is left of the mosaic center, and whether it is above it."""


class MosaicParameters(NamedTuple):
    """The sampled augmentation parameters of one image."""

    use_mosaic: Bool[Array, ""]
    center: Point
    """The point where the tiles meet, on a mosaic plane of twice `max_size`."""
    matrix: Float[Array, "2 2"]
    """The linear part of the affine warp."""
    inverse_matrix: Float[Array, "2 2"]
    translation: Point
    use_mixup: Bool[Array, ""]
    mixup_extent: Point
    """The bounds that the mixup image is resized to fit."""
    mixup_flip: Bool[Array, ""]
    mixup_crop_offset: Point
    hsv_shift: Float[Array, " 3"]
    flip: Bool[Array, ""]


@dataclass(frozen=True, kw_only=True)
class Mosaic(Augmentation):
    """A four-image mosaic under one affine warp, mixup with a fifth image, HSV jitter and a flip.

    Mosaic and mixup are disabled in the final phase of training.
    """

    mosaic: float = 1.0
    """The probability of a mosaic. The affine warp and mixup apply only to mosaics."""
    mixup: float = 1.0
    """The probability that a mosaic is averaged with a fifth image."""
    zoom: tuple[float, float] = (0.1, 2.0)
    """The minimum and maximum scale factor of the affine warp."""
    degrees: float = 10.0
    """The maximum rotation of the affine warp, in degrees, in either direction."""
    shear: float = 2.0
    """The maximum shear of the affine warp along each axis, in degrees."""
    shift: float = 0.1
    """The maximum translation of the affine warp, as a fraction of the image size."""
    hsv: tuple[int, int, int] = (5, 30, 30)
    """The maximum shift of hue (out of 180), saturation and value (out of 255)."""

    @property
    def source_image_count(self) -> int:
        if not self.mosaic:
            return 1
        return TILE_COUNT + 1 if self.mixup > 0 else TILE_COUNT

    def create_loader(self, **loader_fields: Any) -> "BatchLoader[Any]":
        """Return a loader that decodes on the host and composes mosaics on the device.

        Args:
            **loader_fields: The fields of `BatchLoader`, except `augmentation`.
        """
        from ota_jax.data.loaders.mosaic import MosaicLoader  # The loader imports this module.

        return MosaicLoader(augmentation=self, **loader_fields)

    def sample_parameters(
        self, rng: np.random.Generator, batch_size: int, max_size: Size, is_final_phase: bool
    ) -> MosaicParameters:
        """Sample the parameters of a batch, as NumPy arrays with a leading batch axis.

        Args:
            rng: The source of randomness.
            batch_size: The number of images.
            max_size: The maximum (height, width) of an output image.
            is_final_phase: Whether training is in its final phase, which disables mosaic and mixup.
        """
        extent = np.array(max_size[::-1])

        def sample_symmetric(bound: float, *shape: int) -> np.ndarray:
            return rng.uniform(-bound, bound, (batch_size, *shape))

        angle = np.radians(sample_symmetric(self.degrees))
        zoom = rng.uniform(*self.zoom, batch_size)
        cos = zoom * np.cos(angle)
        sin = zoom * np.sin(angle)
        shear = np.where(np.eye(2), 1, np.tan(np.radians(sample_symmetric(self.shear, 2, 2))))
        use_mosaic = (rng.random(batch_size) < self.mosaic) & (not is_final_phase)
        matrix = shear @ np.stack([cos, sin, -sin, cos], axis=1).reshape(batch_size, 2, 2)
        matrix[~use_mosaic] = np.eye(2)
        mixup_extent = np.floor(extent * rng.uniform(0.5, 1.5, (batch_size, 1)))
        max_crop_offset = np.maximum(mixup_extent - extent, 0)
        # The order of these entries is the order of the random draws.
        fields: dict[str, Any] = dict(
            use_mosaic=use_mosaic,
            center=np.floor(extent * rng.uniform(0.5, 1.5, (batch_size, 2))),
            matrix=matrix,
            inverse_matrix=np.linalg.inv(matrix),
            translation=extent * sample_symmetric(self.shift, 2) * use_mosaic[:, None],
            use_mixup=use_mosaic & (rng.random(batch_size) < self.mixup),
            mixup_extent=mixup_extent,
            mixup_flip=rng.random(batch_size) < 0.5,
            mixup_crop_offset=np.floor(max_crop_offset * rng.random((batch_size, 2))),
            hsv_shift=np.trunc(
                sample_symmetric(1, 3) * self.hsv * rng.integers(0, 2, (batch_size, 3))
            ),
            flip=rng.random(batch_size) < self.flip,
        )
        return MosaicParameters(**fields)


@partial(jax.jit, static_argnames=("max_size", "padded_size", "slots"))
def compose_mosaics(
    sources: list[Batch],
    parameters: MosaicParameters,
    max_size: Size,
    padded_size: Size,
    slots: int,
) -> tuple[Batch, Int[Array, " batch"]]:
    """Compose an augmented batch from source batches.

    Args:
        sources: 1, 4 or 5 batches whose images come from `pack_rgb`. The fifth is for mixup.
        parameters: The result of `Mosaic.sample_parameters`.
        max_size: The maximum (height, width) of an output image.
        padded_size: The (height, width) of the output batch.
        slots: The number of ground-truth slots per image.

    Returns:
        The batch, and the number of objects in each image that exceeded `slots`.
    """
    compose = partial(_compose_image, max_size=max_size, padded_size=padded_size, slots=slots)
    return jax.vmap(compose)(sources, parameters)


def _compose_image(
    sources: list[Batch],
    parameters: MosaicParameters,
    max_size: Size,
    padded_size: Size,
    slots: int,
) -> tuple[Batch, Int[Array, ""]]:
    tile_sources = jax.tree.map(lambda *leaves: jnp.stack(leaves), *sources[:TILE_COUNT])
    layout = _TileLayout.from_sources(tile_sources, parameters, max_size)
    extent = jnp.where(parameters.use_mosaic, layout.max_extent, layout.center)
    x = jax.lax.broadcasted_iota(jnp.float32, padded_size, 1) + 0.5
    y = jax.lax.broadcasted_iota(jnp.float32, padded_size, 0) + 0.5
    is_in_image = (x < extent[0]) & (y < extent[1])
    x = jnp.where(parameters.flip, extent[0] - x, x)
    channels = layout.sample_pixels(x, y, parameters)
    objects = layout.warp_objects(parameters, extent)

    for source in sources[TILE_COUNT:]:
        use_mixup = parameters.use_mixup & tile_sources.targets.valid.any()
        mixup_channels, mixup_objects = _sample_mixup_image(source, parameters, x, y)
        channels = [
            jnp.where(use_mixup, (channel + mixup_channel) / 2, channel)
            for channel, mixup_channel in zip(channels, mixup_channels, strict=True)
        ]
        mixup_objects = mixup_objects.apply_mask(use_mixup)
        objects = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), objects, mixup_objects)

    channels = pixels.shift_hsv(channels, parameters.hsv_shift)
    channels = [jnp.where(is_in_image, channel, PAD_VALUE) for channel in channels]
    flipped_boxes = flip_boxes(objects.boxes, extent[0])
    objects = objects._replace(boxes=jnp.where(parameters.flip, flipped_boxes, objects.boxes))
    targets, dropped_count = objects.clip(extent, min_side=1).build_targets(slots, extent)
    return Batch(images=pixels.convert_to_uint8(channels), targets=targets), dropped_count


class _Objects(NamedTuple):
    """The per-object fields of `Targets`."""

    boxes: Float[Array, "*n 4"]
    labels: Int[Array, "*n"]
    valid: Bool[Array, "*n"]
    crowd: Bool[Array, "*n"]

    @classmethod
    def from_targets(cls, targets: Targets) -> Self:
        return cls(
            boxes=targets.boxes, labels=targets.labels, valid=targets.valid, crowd=targets.crowd
        )

    def scale_and_translate(self, scale: Array, translation: Array) -> Self:
        """Transform both corners. A negative `scale` flips the boxes."""
        start, end = (corner * scale + translation for corner in jnp.split(self.boxes, 2, axis=-1))
        boxes = jnp.concatenate([jnp.minimum(start, end), jnp.maximum(start, end)], axis=-1)
        return self._replace(boxes=boxes)

    def apply_mask(self, keep: Array) -> Self:
        return self._replace(valid=self.valid & keep, crowd=self.crowd & keep)

    def clip(self, extent: Point, min_side: float = 0) -> Self:
        boxes = clip_boxes(self.boxes, extent)
        return self._replace(boxes=boxes).apply_mask(exceeds_min_side(boxes, min_side))

    def build_targets(self, slots: int, extent: Point) -> tuple[Targets, Int[Array, ""]]:
        """Compact the objects into the first slots, and count those that exceed `slots`."""
        is_object = self.valid | self.crowd
        slot_indices = jnp.where(is_object, is_object.cumsum() - 1, slots)

        def scatter_to_slots(values: Array) -> Array:
            padded = jnp.zeros((slots, *values.shape[1:]), values.dtype)
            return padded.at[slot_indices].set(values, mode="drop")

        targets = Targets(
            boxes=scatter_to_slots(self.boxes),
            labels=scatter_to_slots(self.labels),
            valid=scatter_to_slots(self.valid),
            crowd=scatter_to_slots(self.crowd),
            image_size=extent[::-1],
        )
        return targets, jnp.maximum(is_object.sum() - slots, 0)


def _fit_within_extent(source: Batch, max_extent: Point) -> tuple[Array, Array]:
    """Return each image's largest extent within `max_extent` at its aspect ratio, and the scale."""
    extent = source.targets.image_size[..., ::-1]
    ratio = (max_extent / extent).min(axis=-1, keepdims=True)
    resized_extent = jnp.maximum(jnp.floor(extent * ratio + 0.01), 1)
    return resized_extent, resized_extent / extent


class _TileLayout(NamedTuple):
    """The tiles' positions on the mosaic plane. Without a mosaic, the first is at the origin."""

    sources: Batch
    max_extent: Point
    center: Point
    scale: Float[Array, "tiles 2"]
    origin: Float[Array, "tiles 2"]

    @classmethod
    def from_sources(cls, sources: Batch, parameters: MosaicParameters, max_size: Size) -> Self:
        max_extent = jnp.array(max_size[::-1], jnp.float32)
        tile_extents, scale = _fit_within_extent(sources, max_extent)
        center = jnp.where(parameters.use_mosaic, parameters.center, tile_extents[0])
        origin = center - tile_extents * IS_BEFORE_CENTER[: len(tile_extents)]
        return cls(
            sources=sources, max_extent=max_extent, center=center, scale=scale, origin=origin
        )

    def sample_pixels(self, x: Array, y: Array, parameters: MosaicParameters) -> pixels.Channels:
        """Return the colors of the warped mosaic at the output coordinates `x` and `y`."""
        translation = parameters.translation
        plane_x, plane_y = (
            x_weight * (x - translation[0]) + y_weight * (y - translation[1])
            for x_weight, y_weight in parameters.inverse_matrix
        )
        quadrant = (plane_x >= self.center[0]) + 2 * (plane_y >= self.center[1])
        tile_index = jnp.minimum(quadrant, len(self.scale) - 1)

        def select_per_pixel(tile_values: Float[Array, "tiles 2"]) -> list[Array]:
            return [
                jax.lax.select_n(tile_index, *(jnp.full(x.shape, value) for value in column))
                for column in tile_values.T
            ]

        left, top = select_per_pixel(self.origin)
        inverse_scale_x, inverse_scale_y = select_per_pixel(1 / self.scale)
        is_on_plane = (
            (plane_x >= 0)
            & (plane_y >= 0)
            & (plane_x < 2 * self.max_extent[0])
            & (plane_y < 2 * self.max_extent[1])
        )
        source_x = jnp.where(is_on_plane, (plane_x - left) * inverse_scale_x, -1)
        source_y = (plane_y - top) * inverse_scale_y
        height, width = select_per_pixel(self.sources.targets.image_size)
        return pixels.sample_bilinear(
            self.sources.images, tile_index, source_x, source_y, height, width
        )

    def warp_objects(self, parameters: MosaicParameters, extent: Point) -> _Objects:
        """Return the objects of all tiles, each with the box that encloses its warped corners."""
        objects = _Objects.from_targets(self.sources.targets)
        objects = objects.scale_and_translate(self.scale[:, None], self.origin[:, None])
        objects = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), objects)
        objects = objects.clip(2 * self.max_extent)
        corners = objects.boxes[:, np.array([[0, 1], [0, 3], [2, 1], [2, 3]])]
        corners = (corners[..., None, :] * parameters.matrix).sum(axis=-1) + parameters.translation
        enclosing_boxes = jnp.hstack([corners.min(axis=1), corners.max(axis=1)])
        return objects._replace(boxes=enclosing_boxes).clip(extent)


def _sample_mixup_image(
    source: Batch, parameters: MosaicParameters, x: Array, y: Array
) -> tuple[pixels.Channels, _Objects]:
    """Return the mixup image, resized to fit `mixup_extent`, flipped within it, and cropped."""
    is_axis_flipped = jnp.array([parameters.mixup_flip, False])
    _, scale = _fit_within_extent(source, parameters.mixup_extent)
    scale = scale * jnp.where(is_axis_flipped, -1, 1)
    origin = parameters.mixup_extent * is_axis_flipped - parameters.mixup_crop_offset
    source_x = (x - origin[0]) / scale[0]
    source_y = (y - origin[1]) / scale[1]
    height, width = source.targets.image_size
    channels = pixels.sample_bilinear(source.images[None], 0, source_x, source_y, height, width)
    is_in_bounds = (x < parameters.mixup_extent[0]) & (y < parameters.mixup_extent[1])
    objects = _Objects.from_targets(source.targets).scale_and_translate(scale, origin)
    return [jnp.where(is_in_bounds, channel, 0) for channel in channels], objects
