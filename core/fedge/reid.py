"""Retrieval scores for re-identification. They need NumPy alone."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedge.errors import BadInput
from fedge.text import suggest

__all__ = ["scores"]

CONVENTIONS = ("torchreid", "easyfl")
JUNK = -1
# How many similarities exist at a time.
_BLOCK_VALUES = 8 * 2**20


def scores(
    query_features: ArrayLike,
    query_ids: ArrayLike,
    query_cameras: ArrayLike,
    gallery_features: ArrayLike,
    gallery_ids: ArrayLike,
    gallery_cameras: ArrayLike,
    convention: Literal["torchreid", "easyfl"] = "torchreid",
) -> dict[str, float]:
    """rank1, rank5, rank10 and mAP as fractions, by cosine similarity. In a tie the wrong answer comes first.

    A query ignores gallery rows with id -1, and those with both its id and its camera. "torchreid" leaves out the
    queries that then have no match. "easyfl" scores them zero, and takes average precision by trapezoids.
    """
    if convention not in CONVENTIONS:
        raise BadInput(f"there is no convention {convention!r}; {suggest(str(convention), CONVENTIONS)}")
    queries, ids, cameras = _checked("query", query_features, query_ids, query_cameras)
    gallery, gallery_ids, gallery_cameras = _checked("gallery", gallery_features, gallery_ids, gallery_cameras)
    if queries.shape[1] != gallery.shape[1]:
        raise BadInput(f"query features are {queries.shape[1]} wide, and gallery features {gallery.shape[1]}")
    junk = np.flatnonzero(gallery_ids == JUNK)
    first_ranks, precisions, step = [], [], max(1, _BLOCK_VALUES // len(gallery))
    for start in range(0, len(queries), step):
        for row, similarities in enumerate(queries[start : start + step] @ gallery.T, start):
            same = np.flatnonzero(gallery_ids == ids[row])
            matches = similarities[same[gallery_cameras[same] != cameras[row]]]
            if len(matches) and ids[row] != JUNK:
                similarities[same] = similarities[junk] = -np.inf
                ranks = _ranks(matches, similarities)
                first_ranks.append(ranks[0])
                precisions.append(_average_precision(ranks, trapezoids=convention == "easyfl"))
    if not (counted := len(queries) if convention == "easyfl" else len(first_ranks)):
        raise BadInput("no query has a match in the gallery from another camera; check the ids and the cameras")
    found = {f"rank{k}": sum(int(rank <= k) for rank in first_ranks) / counted for k in (1, 5, 10)}
    return found | {"mAP": sum(precisions) / counted}


def _ranks(matches: NDArray[Any], others: NDArray[Any]) -> NDArray[np.intp]:
    """Of the matches, best first, from 1. Only what outranks one of them is sorted."""
    rivals = np.sort(others[others >= matches.min()])
    return np.arange(1, len(matches) + 1) + len(rivals) - np.searchsorted(rivals, np.sort(matches)[::-1])


def _average_precision(ranks: NDArray[np.intp], trapezoids: bool) -> float:
    found = np.arange(1, len(ranks) + 1)
    at = found / ranks
    just_before = np.where(ranks > 1, (found - 1) / np.maximum(ranks - 1, 1), 1) if trapezoids else at
    return float((at + just_before).mean() / 2)


def _checked(side: str, features: ArrayLike, ids: ArrayLike, cameras: ArrayLike) -> tuple[NDArray[Any], ...]:
    """With the features scaled to unit length."""
    rows, ids, cameras = np.asarray(features, np.float32), np.asarray(ids), np.asarray(cameras)
    if rows.ndim != 2 or not rows.size:
        raise BadInput(f"{side} features need one row for each image, not the shape {rows.shape}")
    for name, values in (("ids", ids), ("cameras", cameras)):
        if values.shape != (len(rows),) or values.dtype.kind not in "iuf":
            found = f"{values.dtype} of shape {values.shape}"
            raise BadInput(f"{side} {name} must be {len(rows)} numbers, one for each row of features, not {found}")
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not np.isfinite(lengths).all():
        raise BadInput(f"{side} features hold NaN or infinity")
    return rows / np.where(lengths > 0, lengths, 1)[:, None], ids, cameras
