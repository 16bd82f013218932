"""The coordinator's Prometheus metrics. No label holds a device's name or a round's number."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from fedge.exchange.reply import Cause

_SECONDS = (0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600, 10800)
_MAX_METRICS_OF_A_JOB = 32
JOB_STATES = ("waiting", "running", "paused", "completed", "failed", "aborted")
AGENT_STATES = ("online", "sitting_out", "offline", "revoked")
DEVICE_STATES = ("running", "updating", "waiting", "offline", "failed", "skipped")

ROUNDS = Counter("fedge_rounds", "Rounds committed.")
ROUND_SECONDS = Histogram("fedge_round_seconds", "Time from one commit to the next.", buckets=_SECONDS)
PHASE_SECONDS = Histogram("fedge_phase_seconds", "Time in each phase of a round.", ["phase"], buckets=_SECONDS)
PAYLOAD_BYTES = Counter("fedge_payload_bytes", "Payloads of committed rounds.", ["direction"])
REJECTIONS = Counter("fedge_rejections", "Invited agents that did not count in a round.", ["reason"])
ENROLMENTS = Counter("fedge_enrolments", "Requests to join or renew.", ["outcome"])
JOBS = Gauge("fedge_jobs", "Jobs by state.", ["state"])
AGENTS = Gauge("fedge_agents", "Enrolled agents by state.", ["state"])
CLASHES = Gauge("fedge_identity_clashes", "Agents whose identity a second device has lately used.")
JOB_ROUND = Gauge("fedge_job_round", "The last round committed.", ["job_name"])
JOB_COMMITTED = Gauge("fedge_job_last_commit_timestamp_seconds", "When it was committed.", ["job_name"])
JOB_METRIC = Gauge("fedge_job_metric", "The latest pooled value of each metric.", ["job_name", "metric"])
EPSILON = Gauge("fedge_job_privacy_epsilon", "The differential privacy spent.", ["job_name"])
EPSILON_BUDGET = Gauge("fedge_job_privacy_epsilon_budget", "The most that may be spent.", ["job_name"])
EXPIRY = Gauge("fedge_certificate_expiry_timestamp_seconds", "The first expiry among each kind of holder.", ["holder"])
DISK_FREE = Gauge("fedge_disk_free_bytes", "Room on the state folder's disk.")
STORAGE_PAUSED = Gauge("fedge_jobs_paused_by_storage", "Jobs that wait for the disk or the database.")
DAMAGED_FILES = Gauge("fedge_damaged_files", "Stored files that were found missing, or not to match their hash.")
LEADER = Gauge("fedge_leader", "Whether this coordinator leads.")
READY = Gauge("fedge_ready", "Whether it leads, or stands by and could.")
TURNS = Counter("fedge_leader_turns", "Times that it took the lead.")
ROLLOUTS = Counter("fedge_rollouts", "Promotions, canaries' decisions and rollbacks.", ["event"])
MODEL_VERSION = Gauge("fedge_model_version", "The newest live version; 0 for none.", ["model"])
MODEL_CANARY = Gauge("fedge_model_canary", "1 while canaries try a version.", ["model"])
MODEL_DEVICES = Gauge("fedge_model_devices", "Devices, by how far they are with their version.", ["model", "state"])
# Only the leader speaks for these.
OF_THE_FLEET = (
    *(JOBS, AGENTS, EXPIRY),
    *(JOB_ROUND, JOB_COMMITTED, JOB_METRIC, EPSILON, EPSILON_BUDGET),
    *(MODEL_VERSION, MODEL_CANARY, MODEL_DEVICES),
)

for _metric, _values in (
    (ROLLOUTS, ("promoted", "canary_passed", "canary_failed", "rolled_back")),
    (PHASE_SECONDS, ("describe", "initialise", "train", "masking", "reduce", "evaluate", "commit")),
    (PAYLOAD_BYTES, ("up", "down")),
    (REJECTIONS, tuple(cause for cause in Cause if cause != Cause.RESTING)),
    (ENROLMENTS, ("issued", "refused", "limited")),
):
    for _value in _values:
        _metric.labels(_value)

_metric_names: dict[str, set[str]] = {}


def count_round(job_name: str, record: Mapping[str, Any]) -> None:
    ROUNDS.inc()
    ROUND_SECONDS.observe(record["seconds"])
    PAYLOAD_BYTES.labels("up").inc(record["bytes_up"])
    PAYLOAD_BYTES.labels("down").inc(record["bytes_down"])
    JOB_ROUND.labels(job_name).set(record["round"])
    JOB_COMMITTED.labels(job_name).set_to_current_time()
    if "privacy" in record:
        EPSILON.labels(job_name).set(record["privacy"]["epsilon"])
    for cause in record["causes"].values():
        if cause != Cause.RESTING:
            REJECTIONS.labels(cause).inc()
    names = _metric_names.setdefault(job_name, set())
    for name, value in record["metrics"].items():
        # Devices choose these names, so their number is capped.
        if name in names or len(names) < _MAX_METRICS_OF_A_JOB:
            names.add(name)
            JOB_METRIC.labels(job_name, name).set(float("nan") if value is None else value)
