"""A site's training images, and its queries with their gallery."""

from collections import defaultdict
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from fedge.data.images.files import find_folder
from fedge.data.images.shots import FOLDERS, Listing, Shot, list_shots
from fedge.errors import FedgeError
from fedge.tasks.reid.params import Params
from fedge.tasks.vision.cache import CachedImages
from fedge.worker_messages import Fault, WorkFailed

Skipped = dict[str, float]


class Queries(Dataset[tuple[Tensor, Tensor]]):
    """The queries that count. A site's scores weigh as much as these, so the fleet's are the mean over all queries.

    A label is (person, camera).
    """

    def __init__(self, queries: CachedImages, gallery: CachedImages, with_unmatched: bool) -> None:
        self._queries, self.gallery = queries, gallery
        cameras_of = defaultdict(set)
        for person, camera in gallery.labels.tolist():
            cameras_of[person].add(camera)
        matched = [row for row, (person, camera) in enumerate(queries.labels.tolist()) if cameras_of[person] - {camera}]
        if not matched:
            raise FedgeError(
                "no query has a readable match in the gallery from another camera; check the images' names"
            )
        self._rows = range(len(queries)) if with_unmatched else matched

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self._queries[self._rows[row]]


def count_identities(root: Path, params: Params) -> int:
    if (count := len({shot.person for shot in _listing(root, "train", params).shots})) < 2:
        raise FedgeError("its training folder has one identity, and a classifier needs two or more")
    return count


def read_training(root: Path, params: Params) -> tuple[CachedImages, Skipped]:
    listing = _listing(root, "train", params)
    numbers = {person: number for number, person in enumerate(sorted({shot.person for shot in listing.shots}))}
    paths, labels = [shot.path for shot in listing.shots], [numbers[shot.person] for shot in listing.shots]
    images = CachedImages(paths, labels, params.size, params.cache_mib * 2**20)
    images.require_some()
    return images, _skipped(images.unreadable, len(listing.unnamed))


def read_test(root: Path, params: Params) -> tuple[Queries | None, Skipped]:
    if not any(find_folder(root, *FOLDERS[part]) for part in ("query", "gallery")):
        return None, {}
    numbers: dict[object, int] = {}

    def label(shot: Shot, part: str) -> list[int]:
        # With no camera in the names, query and gallery count as two cameras.
        return [numbers.setdefault(key, len(numbers)) for key in (shot.person, shot.camera or (part,))]

    parts, room, unnamed = [], params.cache_mib * 2**20, 0
    for part in ("query", "gallery"):
        shots, others = _listing(root, part, params)
        parts.append(CachedImages([s.path for s in shots], [label(s, part) for s in shots], params.size, room))
        room, unnamed = room - parts[-1].cache.nbytes, unnamed + len(others)
    queries = Queries(parts[0], parts[1], with_unmatched=params.convention == "easyfl")
    return queries, _skipped(sum(images.unreadable for images in parts), unnamed)


def _listing(root: Path, part: str, params: Params) -> Listing:
    listing = list_shots(root, part, params.pattern)
    if listing is None:
        raise FedgeError(f"the dataset has no {part} folder; name it {' or '.join(FOLDERS[part])}")
    if len(listing.unnamed) > len(listing.shots):
        reason = (
            f"most names in the {part} folder do not say who is in the image; use names like 0002_c1s1_01.jpg or "
            "one folder for each identity, or give a [params] pattern that matches them"
        )
        raise WorkFailed(Fault.JOB, reason, f"one is {listing.unnamed[0]}")
    if not listing.shots:
        raise FedgeError(f"the {part} folder has no images, other than junk")
    return listing


def _skipped(unreadable: int, unnamed: int) -> Skipped:
    return {reason: count for reason, count in {"unreadable": unreadable, "unnamed": unnamed}.items() if count}
