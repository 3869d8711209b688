"""Decoding, conversion, resizing and padding of uint8 RGB images."""

import io
import threading
from typing import IO

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
from etils import epath
from numpy.typing import ArrayLike

from ota_jax.errors import InputError, require
from ota_jax.geometry.resizing import Size
from ota_jax.runtime.console import log_message
from ota_jax.runtime.storage import open_file, read_bytes, write_bytes

IMAGE_EXTENSIONS = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"})
MAX_PIXELS = 80_000_000
PAD_VALUE = 114
"""The gray level of padding pixels."""
MIN_GRAY_LEVELS = 32
JPEG_SIGNATURE = b"\xff\xd8"
JPEG_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}

_has_warned_about_range = threading.Event()

type Encoded = epath.PathLike | bytes


def _read_header(file: IO[bytes], name: object) -> tuple[Size, bool]:
    """Return the stored size, and whether the EXIF orientation swaps height and width."""
    too_large = f"{name} is too large: the limit is {MAX_PIXELS:,} pixels per image"
    try:
        with PIL.Image.open(file) as image:
            width, height = image.size
            # The PNG subclass's `getexif` would decode all pixels first.
            orientation = PIL.Image.Image.getexif(image).get(PIL.ExifTags.Base.Orientation, 1)
            # Pillow and OpenCV always apply a TIFF's orientation, regardless of flags.
            is_transposed = orientation > 4 and image.format != "TIFF"
    except PIL.Image.DecompressionBombError:
        raise InputError(f"{too_large}.") from None
    except OSError:
        raise InputError(f"{name} is not a readable image.") from None
    require(width * height <= MAX_PIXELS, f"{too_large}, got {width}x{height}.")
    return (height, width), is_transposed


def read_size(source: Encoded, name: object = None) -> Size:
    """Return an image's (height, width) after EXIF orientation. Only the header is read.

    Args:
        source: A path, or the content of an image file.
        name: The name to use in error messages if `source` is not a path.
    """
    if isinstance(source, bytes):
        file = io.BytesIO(source)
    else:
        file = open_file(source)
        name = source
    with file:
        (height, width), is_transposed = _read_header(file, name)
    return (width, height) if is_transposed else (height, width)


def get_declared_size(height: float | None, width: float | None, source: Encoded | None) -> Size:
    """Return an annotation's image size or, if that is null or out of range, the file's.

    Args:
        height: The annotated height.
        width: The annotated width.
        source: The image file. Without one, the fallback is (0, 0).
    """
    if height and width and 1 <= height < MAX_PIXELS and 1 <= width < MAX_PIXELS:
        return int(height), int(width)
    return read_size(source) if source else (0, 0)


def describe_narrow_range(source: Encoded | np.ndarray) -> str | None:
    """Return a message if a 16-bit image has fewer than `MIN_GRAY_LEVELS` levels in 8 bits.

    Args:
        source: A path, the content of an image file, or decoded pixels.
    """
    if isinstance(source, np.ndarray):
        pixels = source
    else:
        data = source if isinstance(source, bytes) else read_bytes(source)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH)
    if pixels is None or pixels.dtype != np.uint16:
        return None
    min_value = int(pixels.min())
    max_value = int(pixels.max())
    level_count = (max_value >> 8) - (min_value >> 8) + 1
    if min_value == max_value or level_count >= MIN_GRAY_LEVELS:
        return None
    return (
        f"this 16-bit image uses only the values {min_value} to {max_value}, which become "
        f"{level_count} gray level(s) in 8 bits. Rescale such images to the full range"
    )


def _warn_about_narrow_range(source: bytes | np.ndarray, name: object) -> None:
    if not _has_warned_about_range.is_set() and (message := describe_narrow_range(source)):
        _has_warned_about_range.set()
        log_message(f"Warning: {name}: {message}. This warning is shown once.")


def _select_jpeg_reduction(stored_size: Size, min_size: Size) -> int:
    for factor in JPEG_REDUCTION_FLAGS:
        # The factor must divide the size exactly, because rounding would shift the boxes.
        if min(stored_size) >= factor * min(min_size) and not np.mod(stored_size, factor).any():
            return factor
    return 1


def read_image(
    source: Encoded,
    expected_size: Size | None = None,
    min_size: Size | None = None,
    name: object = None,
) -> np.ndarray:
    """Decode an image to uint8 RGB, and apply its EXIF orientation.

    Args:
        source: A path, or the content of an image file.
        expected_size: The annotated (height, width). If it matches only the stored size, the
            EXIF orientation is ignored.
        min_size: Allows a JPEG to be decoded at 1/2, 1/4 or 1/8 scale, which is faster, as long
            as its short side remains at least that of `min_size`.
        name: The name to use in error messages if `source` is not a path.
    """
    if isinstance(source, bytes):
        data = source
    else:
        data = read_bytes(source)
        name = source
    stored_size, is_transposed = _read_header(io.BytesIO(data), name)
    height, width = stored_size[::-1] if is_transposed else stored_size
    flags = cv2.IMREAD_COLOR_RGB
    if expected_size and expected_size != (height, width):
        require(
            expected_size == stored_size,
            f"{name} is {width}x{height} pixels, "
            f"but annotated as {expected_size[1]}x{expected_size[0]}.",
        )
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    is_jpeg = data.startswith(JPEG_SIGNATURE)
    reduction = _select_jpeg_reduction(stored_size, min_size) if min_size and is_jpeg else 1
    flags |= JPEG_REDUCTION_FLAGS.get(reduction, 0)

    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise InputError(f"{name} is corrupt or truncated, or has more than 16 bits per sample.")
    if expected_size and image.shape[:2] != tuple(side // reduction for side in expected_size):
        raise InputError(
            f"{name} stores an EXIF orientation after its pixel data. "
            "Save it again with the rotation applied."
        )
    if not is_jpeg and np.ptp(image[::8, ::8, 1]) < MIN_GRAY_LEVELS:
        _warn_about_narrow_range(data, name)
    return image


def convert_to_rgb(source: ArrayLike | PIL.Image.Image) -> np.ndarray:
    """Convert an image to a contiguous uint8 RGB array.

    Args:
        source: A grayscale, RGB or RGBA array of uint8 or uint16, or a Pillow image.
    """
    # Pillow's `convert` would clip modes of more than 8 bits instead of scaling them.
    if isinstance(source, PIL.Image.Image) and not source.mode.startswith(("I", "F")):
        source = source.convert("RGB")
    image = np.asarray(source)
    if image.ndim == 2:
        image = image[..., None]
    require(
        image.ndim == 3 and image.shape[2] in (1, 3, 4) and image.size,
        f"An image must be [height, width] or [height, width, 1, 3 or 4], got {image.shape}.",
    )
    require(
        image.dtype in (np.uint8, np.uint16),
        f"An image must be uint8 or uint16, got {image.dtype}, whose value range is ambiguous.",
    )
    if image.dtype == np.uint16:
        _warn_about_narrow_range(image[..., :3], "An array")
        image = (image >> 8).astype(np.uint8)
    return np.ascontiguousarray(image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3])


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize bilinearly, or by area averaging where bilinear sampling would skip pixels.

    Args:
        image: `[height, width, channels]`.
        size: The new (height, width).
    """
    if image.shape[:2] == size:
        return image
    interpolation = cv2.INTER_AREA if 2 * size[0] <= len(image) else cv2.INTER_LINEAR
    return cv2.resize(image, size[::-1], interpolation=interpolation)


def resize_label_map(label_map: np.ndarray, size: Size) -> np.ndarray:
    """Resize by nearest-neighbor interpolation.

    Args:
        label_map: Integers, `[height, width]`.
        size: The new (height, width).
    """
    return cv2.resize(label_map, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def pad_and_stack(arrays: list[np.ndarray], padded_size: Size, fill: int = PAD_VALUE) -> np.ndarray:
    """Pad arrays at the bottom and right, and stack them.

    Args:
        arrays: Images or label maps.
        padded_size: The (height, width) of the result.
        fill: The padding value.
    """
    batch = np.full((len(arrays), *padded_size, *arrays[0].shape[2:]), fill, arrays[0].dtype)
    for padded, array in zip(batch, arrays, strict=True):
        padded[: array.shape[0], : array.shape[1]] = array
    return batch


def write_image(path: epath.Path, image: np.ndarray) -> None:
    """Encode and write an image.

    Args:
        path: The destination. Its suffix selects the format.
        image: uint8 RGB.
    """
    _, encoded = cv2.imencode(path.suffix, image[..., ::-1])
    write_bytes(path, encoded.tobytes())
