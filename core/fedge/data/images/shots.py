"""Who is in each image, and which camera took it, from the names of files and folders."""

import re
from pathlib import Path
from typing import NamedTuple

from fedge.data.images.files import find_folder, images_in
from fedge.reid import JUNK

# Where both are there, `train` is `train_all` less a few images of each person.
FOLDERS = {
    "train": ("train_all", "train", "bounding_box_train"),
    "query": ("query",),
    "gallery": ("gallery", "bounding_box_test"),
}
_KNOWN_NAMES = (
    re.compile(r"(?P<id>-1|\d+)_c(?P<camera>\d+)", re.IGNORECASE),
    re.compile(r"cam_(?P<camera>[^_]+)_(?P<id>-1|\d+)", re.IGNORECASE),
)


class Shot(NamedTuple):
    path: Path
    person: str
    camera: str | None


class Listing(NamedTuple):
    shots: list[Shot]
    # Images whose names do not say who is in them.
    unnamed: list[Path]


def list_shots(root: Path, part: str, pattern: str | None) -> Listing | None:
    """Without the junk. None if there is no folder for that part."""
    if not (folder := find_folder(root, *FOLDERS[part])):
        return None
    listing = Listing([], [])
    for path in images_in(folder):
        person, camera = parse_name(path.relative_to(folder), pattern)
        if person is None:
            listing.unnamed.append(path)
        elif person != str(JUNK):
            listing.shots.append(Shot(path, person, camera))
    return listing


def parse_name(path: Path, pattern: str | None) -> tuple[str | None, str | None]:
    """The person and the camera. `path` starts below the part's folder."""
    own = re.search(pattern, path.as_posix()) if pattern else None
    match = own or next(filter(None, (known.match(path.name) for known in _KNOWN_NAMES)), None)
    if pattern and not match:
        # Going by the folder would drop the camera without a word, and inflate the scores.
        return None, None
    found = match.groupdict() if match else {}
    return _plain(found.get("id") or (path.parts[0] if path.parts[1:] else None)), _plain(found.get("camera"))


def _plain(name: str | None) -> str | None:
    """0002 and 2 are one person."""
    return name and (str(int(name)) if re.fullmatch(r"-?\d+", name) else name.lower())
