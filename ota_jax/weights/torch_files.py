"""Read PyTorch checkpoints without PyTorch, and without executing code from their pickles."""

import io
import pickle
import zipfile
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from ota_jax.errors import InputError, require

type StateDict = dict[str, np.ndarray]

STORAGE_DTYPES = {
    "Float": "f4",
    "Half": "f2",
    "Double": "f8",
    "Long": "i8",
    "BFloat16": jnp.bfloat16,
}
MAX_UNCOMPRESSED_BYTES = 8 << 30


class _PlaceholderObject(dict[object, object]):
    """Replaces every class and function that a pickle references, except those of tensors."""

    def __init__(self, *_args: object, **_kwargs: object) -> None:
        super().__init__()

    def __setstate__(self, _state: object) -> None:
        pass


def _rebuild_tensor(
    storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int], *_args: object
) -> np.ndarray:
    byte_strides = [stride * storage.itemsize for stride in strides]
    # NumPy checks that the view stays within the storage.
    view = np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)
    require(
        view.size <= storage.size,
        f"a tensor has {view.size} elements, but its storage has only {storage.size}",
    )
    return view


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.read(pickle_name)))
        self.archive = archive
        self.storage_directory = pickle_name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _rebuild_tensor(*arguments)
        if module == "torch" and name.endswith("Storage"):
            return np.dtype(STORAGE_DTYPES.get(name.removesuffix("Storage"), "u1"))
        return type("Placeholder", (_PlaceholderObject,), {})

    def persistent_load(self, pid: Any) -> np.ndarray:
        _, dtype, key, *_ = pid
        return np.frombuffer(self.archive.read(f"{self.storage_directory}/{key}"), dtype)


def read_checkpoint(path: epath.Path) -> StateDict:
    """Return the tensors of a checkpoint's `model` entry, or of a bare state dict.

    Args:
        path: A file from `torch.save`, in the zip format.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
            require(
                size <= MAX_UNCOMPRESSED_BYTES,
                f"its uncompressed size is {size:,} bytes, "
                f"and the limit is {MAX_UNCOMPRESSED_BYTES >> 30} GiB",
            )
            content = _RestrictedUnpickler(archive).load()
        entries = content.get("model", content).items()
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(
            f"{path} is not a checkpoint from PyTorch 1.6 or later ({error})."
        ) from None
    return {name: value for name, value in entries if isinstance(value, np.ndarray)}
