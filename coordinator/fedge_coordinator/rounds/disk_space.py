"""The most that one round of training writes to the coordinator's disk."""

import numpy as np

from fedge.compression import codec_for, feeds_back
from fedge.job import Job
from fedge.privacy.changes import stretches
from fedge.tensors import patch
from fedge.tensors.layout import Layout


def round_bytes(job: Job, layout: Layout, cohort: int) -> int:
    model, rounded = layout.size, patch.most_rounded_bytes(layout)
    update = _masked_bytes(layout) if job.privacy.secure_aggregation else model
    if codec_for(job, job.method, 1, "up"):
        # It is kept as it came, and unpacked.
        update += rounded
    made = job.method.models_written(cohort) * model
    if job.privacy.is_on:
        # The mean that the method is given in place of the updates.
        made += model
    if codec := codec_for(job, job.method, 1, "down"):
        # The rounded model, its patch, and the latest patches, which add up to less than a model.
        made += model + rounded + model
        made += patch.residual_bytes(layout) if feeds_back(codec) else 0
    return cohort * update + made


def _masked_bytes(layout: Layout) -> int:
    return sum(stretch.piece.count * np.dtype(stretch.lane).itemsize for stretch in stretches(layout))
