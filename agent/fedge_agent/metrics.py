"""The agent's Prometheus metrics."""

from prometheus_client import Counter, Gauge

CONNECTED = Gauge("fedge_agent_connected", "1 while the coordinator's stream is open.")
CONNECTIONS = Counter("fedge_agent_connections", "Connections made.")
SITTING_OUT = Gauge("fedge_agent_sitting_out", "1 while one of the owner's limits keeps work away.")
WORK = Counter(
    "fedge_agent_work", "Assignments by outcome: done, a job, data or system fault, or declined.", ["outcome"]
)
WORK_SECONDS = Counter("fedge_agent_work_seconds", "Time that workers spent on assignments.")
WORKERS = Gauge("fedge_agent_workers", "Warm workers.")
WORKER_MEMORY = Gauge("fedge_agent_worker_memory_bytes", "Resident memory of the workers.")
PAYLOAD_BYTES = Counter("fedge_agent_payload_bytes", "Payloads moved.", ["direction"])
EXPIRY = Gauge("fedge_agent_certificate_expiry_timestamp_seconds", "When the certificate expires.")
CLOCK_SKEW = Gauge("fedge_agent_clock_skew_seconds", "This device's clock, less the coordinator's.")
DISK_FREE = Gauge("fedge_agent_disk_free_bytes", "Room on the state folder's disk.")
MEMORY_AVAILABLE = Gauge("fedge_agent_memory_available_bytes", "Memory available on the device.")
TEMPERATURE = Gauge("fedge_agent_temperature_celsius", "The hottest sensor; NaN if there is none.")
ON_BATTERY = Gauge("fedge_agent_on_battery", "1 while the device runs on its battery.")
MODEL_VERSION = Gauge("fedge_agent_model_version", "The version that is current here; 0 for none.", ["model"])
MODEL_TRIALS = Counter("fedge_agent_model_trials", "Checks of promoted models, by outcome.", ["outcome"])

for _outcome in ("passed", "waiting", "failed"):
    MODEL_TRIALS.labels(_outcome)
for _outcome in ("done", "job", "data", "system", "unfit"):
    WORK.labels(_outcome)
for _direction in ("up", "down"):
    PAYLOAD_BYTES.labels(_direction)
