"""Which methods and settings `[privacy]` can go with. Each check raises ValueError, with the reason."""

from fedge.methods.base import Method
from fedge.settings.built_in import BUILT_IN
from fedge.settings.job import JobSettings


def check_privacy(job: JobSettings, method: Method) -> None:
    if not job.privacy.is_on:
        return
    what = "differential privacy" if job.privacy.is_differential else "secure aggregation"
    if reason := method.needs_single_replies:
        raise ValueError(f"[privacy]: {what} gives the coordinator only a sum, and {reason}")
    if job.transfer.compression == "fedpaq":
        raise ValueError(f"[privacy]: with {what} only downloads can be compressed; use compression = 'auto'")
    if job.privacy.secure_aggregation and (job.agents.per_round or job.privacy.min_cohort) < job.privacy.min_cohort:
        raise ValueError(f"[privacy]: a secure sum needs {job.privacy.min_cohort} agents; raise [agents] per_round")
    if job.privacy.is_differential:
        _check_nothing_escapes(job, method)


def _check_nothing_escapes(job: JobSettings, method: Method) -> None:
    if not method.trains_a_network:
        raise ValueError(f"[privacy]: differential privacy is for networks, not {method.name}")
    if job.task in BUILT_IN and not job.privacy.public_facts:
        raise ValueError(
            f"[privacy]: the task {job.task} pools class names or statistics before round 1, which differential "
            "privacy does not cover; set public_facts = true if they are no secret"
        )
    if judged := job.evaluate.model_fields_set - {"every", "agents"}:
        raise ValueError(f"[privacy]: differential privacy withholds all metrics; remove [evaluate] {min(judged)}")
    if "weighting" in method.model_fields_set and method.weighs_by_samples:
        raise ValueError("[privacy]: differential privacy weighs all agents alike; remove [method] weighting")
    if job.samples_in_secret and job.agents.grace is not None:
        raise ValueError("[privacy]: with grace, who counts depends on who else was drawn; use [agents] deadline")
