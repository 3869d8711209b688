"""Find the image files that annotations name.

No format says which directory its image names are relative to. That base directory is chosen once
for a whole group of names, so a missing image is never replaced by a namesake from elsewhere.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ota_jax.data.dataset import AnnotationIssue
from ota_jax.data.formats.files import SPLIT_NAMES, FileIndex, infer_split
from ota_jax.data.identity import list_suffixes, normalize_path, split_path, summarize_names
from ota_jax.data.images import IMAGE_EXTENSIONS

IMAGE_DIRECTORIES = "images", "jpegimages"
ANNOTATION_DIRECTORIES = "labels", "annotations", "xmls"
MASK_DIRECTORY = re.compile(r"segmentation\w*|panoptic_\w*|(\w+_)?masks|trimaps")
FOREIGN_PATH = re.compile(r"[/\\]|\.\.[/\\]|[A-Za-z]+:[/\\]")


class NameGroup(NamedTuple):
    """The image names in one annotation file, or in one directory of per-image files."""

    directory: str
    names: Sequence[str]
    split: str | None
    is_per_image: bool = False
    """Whether `directory` has a file per image, so that the images are in its counterpart."""


class _Rank(NamedTuple):
    """How well a base directory fits a group. Greater is better."""

    is_declared: bool
    negative_dropped_count: int
    is_split_compatible: bool
    shared_component_count: int
    negative_extra_count: int
    is_conventional: bool


def split_extension(path: str) -> tuple[str, str]:
    """Return a path without its image extension, and that extension in lower case or ""."""
    stem, dot, extension = path.rpartition(".")
    extension = (dot + extension).lower()
    return (stem, extension) if extension in IMAGE_EXTENSIONS else (path, "")


def is_mask(path: str) -> bool:
    """Return whether a file is a PNG in one of the conventional directories for masks."""
    directory, _, name = path.lower().rpartition("/")
    return name.endswith(".png") and bool(MASK_DIRECTORY.fullmatch(directory.rpartition("/")[2]))


def replace_component(path: str, old_names: Sequence[str], new_name: str) -> str:
    """Replace the last component of `path` that is one of `old_names`, in any letter case."""
    pattern = f"^(.*/)?(?:{'|'.join(old_names)})(?=/|$)"
    return re.sub(pattern, rf"\g<1>{new_name}", path, flags=re.IGNORECASE)


class ImageResolver:
    """Maps names to the images of an index. A file that was searched for goes to one record only."""

    def __init__(self, index: FileIndex, images: Iterable[str] | None = None) -> None:
        self._index = index
        self._owners: dict[str, tuple[_Rank, str]] = {}
        self._by_suffix = defaultdict[str, list[str]](list)
        self.issues: list[AnnotationIssue] = []
        for path in index.list_files(IMAGE_EXTENSIONS) if images is None else images:
            suffixes = list_suffixes(split_extension(path)[0])
            self._by_suffix[f"/{suffixes[0]}"].append(path)
            for suffix in suffixes:
                self._by_suffix[suffix].append(path)

    def resolve(self, groups: Sequence[NameGroup]) -> list[dict[str, str]]:
        """Return, for each group, the path from the root of each name that was found."""
        results: list[dict[str, str]] = [{} for _ in groups]
        matches = [
            (rank, paths, result)
            for group, result in zip(groups, results, strict=True)
            for rank, paths in self._choose_bases(group)
        ]
        # Another split's directory is a common pool only if that split's records use it too.
        used_directories = {
            posixpath.dirname(path)
            for rank, paths, _ in matches
            if rank.is_declared or rank.is_split_compatible
            for path in paths.values()
        }
        for rank, paths, result in sorted(matches, key=lambda match: match[0], reverse=True):
            is_other_split = not (rank.is_declared or rank.is_split_compatible)
            for name, path in paths.items():
                if is_other_split and posixpath.dirname(path) not in used_directories:
                    self._warn(
                        name,
                        f"its namesake {path} is in another split; if it is meant, give that path",
                    )
                elif (
                    self._owners.setdefault(path, (rank, name)) == (rank, name) or rank.is_declared
                ):
                    result[name] = path
                else:
                    self._warn(name, f"its namesake {path} belongs to another record")
        return results

    def _warn(self, location: str, message: str) -> None:
        self.issues.append(AnnotationIssue(location, message, fatal=False))

    def _choose_bases(self, group: NameGroup) -> list[tuple[_Rank, dict[str, str]]]:
        """Return the best base directory, and any others that hold only the remaining names."""
        candidates = self._find_counterpart(group) or self._search_suffixes(group)
        ranked = []
        for (dropped, base), matches in candidates.items():
            rank = _rank_base(group, dropped, base, matches)
            exact_count = sum(bool(_filter_extension(*match)) for match in matches.items())
            if exact_count or not rank.negative_extra_count:
                # A higher match count is no reason to prefer `depth` to `rgb`.
                count = 0 if rank.negative_extra_count else exact_count
                is_voc = "annotations" in split_path(group.directory)
                is_native = rank.is_declared and is_voc == ("jpegimages" in split_path(base))
                ranked.append(((exact_count > 0, rank, count, is_native), dropped, base, matches))
        ranked.sort(key=lambda candidate: candidate[0], reverse=True)
        chosen = []
        taken: dict[str, tuple[object, dict[str, str]]] = {}
        prefixes: list[str] = []
        bases: list[str] = []
        for order, dropped, base, matches in ranked:
            rank = order[1]
            if overlap := matches.keys() & taken.keys():
                for name in overlap:
                    other_order, other_paths = taken[name]
                    if other_order == order and name in other_paths:
                        self._warn(
                            name, f"it could be {other_paths.pop(name)} or {matches[name][0]}"
                        )
                continue
            # Names that resolve in full show that their neighbors are not foreign paths either.
            is_local = any(dropped.startswith(prefix) and dropped != prefix for prefix in prefixes)
            if is_local and not FOREIGN_PATH.match(next(iter(matches))):
                continue
            if any(prefix and dropped.startswith(f"{prefix}/") for prefix in prefixes):
                continue
            if chosen and not (rank.is_declared or (rank.is_split_compatible and order[0])):
                continue
            if not rank.is_declared and any(base.startswith(f"{parent}/") for parent in bases):
                continue
            paths = self._choose_files(base, matches)
            taken |= dict.fromkeys(matches, (order, paths))
            prefixes.append(dropped)
            bases.append(base)
            chosen.append((rank, paths))
        return chosen

    def _find_counterpart(self, group: NameGroup) -> dict[tuple[str, str], dict[str, list[str]]]:
        """Return the matches in a per-image group's own directory and in its `images` counterpart."""
        if not group.is_per_image:
            return {}
        candidates = defaultdict[tuple[str, str], dict[str, list[str]]](dict)
        for base in _list_counterparts(group.directory):
            for name in group.names:
                key = "/".join(split_path(f"{base}/{split_extension(name)[0]}"))
                if paths := self._by_suffix.get(f"/{key}"):
                    candidates["", base][name] = paths
        return candidates

    def _search_suffixes(self, group: NameGroup) -> dict[tuple[str, str], dict[str, list[str]]]:
        """Return the longest suffix matches, by the dropped prefix and the base that replaces it."""
        candidates = defaultdict[tuple[str, str], dict[str, list[str]]](lambda: defaultdict(list))
        for name in group.names:
            if FOREIGN_PATH.match(name) and (path := self._find_declared_file(group, name)):
                candidates["", group.directory][name] = [path]
                continue
            parts = split_path(split_extension(name)[0])
            for start in range(len(parts)):
                paths = self._by_suffix.get("/".join(parts[start:]), ())
                is_complete = not start and len(parts) > 1
                paths = [path for path in paths if is_complete or not is_mask(path)]
                for path in paths:
                    base = _get_base(path.rpartition("/")[0], len(parts) - start - 1)
                    candidates["/".join(parts[:start]), base][name].append(path)
                if paths:
                    break
        return candidates

    def _find_declared_file(self, group: NameGroup, name: str) -> str | None:
        """Return the file that an absolute path or a path with `..` names on this machine."""
        if "://" in name and not name.startswith("gs://"):
            return None
        directory = "" if "://" in name else group.directory
        path = self._index.get_name(posixpath.join(directory, name.replace("\\", "/")))
        is_present = path in self._index.file_ids or self._index.get_path(path).is_file()
        return path if is_present else None

    def _choose_files(self, base: str, matches: dict[str, list[str]]) -> dict[str, str]:
        """Choose among the files of a base that differ from a name in extension or letter case."""
        # Where one stem has two files, the second extension holds something else, such as masks.
        may_substitute = all(len(paths) == 1 for paths in matches.values())
        result = {}
        substituted = []
        for name, paths in matches.items():
            exact = _filter_extension(name, paths)
            if len(exact) > 1:
                same_case = re.compile(rf"(^|/){re.escape(name.rpartition('/')[2])}(\.\w+)?$")
                exact = list(filter(same_case.search, exact)) or exact
            if len(exact) > 1:
                self._warn(name, f"it could be {exact[0]} or {exact[1]}")
            elif exact:
                result[name] = exact[0]
            elif may_substitute:
                result[name] = paths[0]
                substituted.append(f"{paths[0]} for {name}")
        if substituted:
            self._warn(base or ".", f"another extension is read: {summarize_names(substituted)}")
        return result


@cache
def _get_base(directory: str, removed_count: int) -> str:
    parts = split_path(directory)
    return "/".join(parts[: len(parts) - removed_count])


def _filter_extension(name: str, paths: list[str]) -> list[str]:
    extension = split_extension(name)[1]
    return [path for path in paths if path.lower().endswith(extension)]


def _list_counterparts(directory: str) -> list[str]:
    directory = normalize_path(directory)
    renamed = (replace_component(directory, ANNOTATION_DIRECTORIES, n) for n in IMAGE_DIRECTORIES)
    return list(dict.fromkeys([*renamed, directory]))


def _rank_base(group: NameGroup, dropped: str, base: str, names: Iterable[str]) -> _Rank:
    own_parts = set(split_path(group.directory))
    base_parts = set(split_path(base))
    split = SPLIT_NAMES.get(dropped.rpartition("/")[2], group.split)
    splits = {split, infer_split(base)} - {None}
    extra_parts = {
        part
        for part in base_parts - own_parts - set(IMAGE_DIRECTORIES)
        if split is None or infer_split(part) != split
    }
    is_beside = base_parts == own_parts
    if group.is_per_image:
        is_declared = base in _list_counterparts(group.directory)
    else:
        has_directories = any("/" in name or "\\" in name for name in names)
        is_declared = has_directories and not dropped and (is_beside or not base)
    is_same_split = split is not None and infer_split(base) == split
    return _Rank(
        is_declared=is_declared,
        negative_dropped_count=-len(split_path(dropped)),
        is_split_compatible=len(splits) < 2 or ("trainval" in splits and "test" not in splits),
        shared_component_count=len(own_parts & base_parts - set(ANNOTATION_DIRECTORIES))
        + is_same_split,
        negative_extra_count=-len(extra_parts),
        is_conventional=is_beside or not base_parts.isdisjoint(IMAGE_DIRECTORIES),
    )
