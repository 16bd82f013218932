"""The metrics that are read off the running coordinator, not counted as things happen."""

from collections import Counter

from fedge.daemon.threads import in_thread
from fedge.link.keys import load_certificate
from fedge_coordinator import metrics
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.store.members import AGENT
from fedge_coordinator.trust.server_certificate import ServerCertificate


async def set_gauges(coordinator: Coordinator, certificate: ServerCertificate) -> None:
    enrolled, revoked, first_expiry = await in_thread(coordinator.members.census, AGENT)
    jobs = Counter(await in_thread(coordinator.jobs.count_by_state))
    live = Counter(runner.status()[0] for runner in coordinator.scheduler.runners.values())
    jobs["running"] = 0
    for state in metrics.JOB_STATES:
        metrics.JOBS.labels(state).set(jobs[state] + live[state])
    metrics.STORAGE_PAUSED.set(live["paused"])
    metrics.DAMAGED_FILES.set(len(coordinator.blobs.damaged))

    sessions = coordinator.fleet.sessions
    sitting_out = sum(bool(session.standing.sits_out) for session in sessions.values())
    agents = (len(sessions) - sitting_out, sitting_out, max(0, enrolled - revoked - len(sessions)), revoked)
    for state, number in zip(metrics.AGENT_STATES, agents, strict=True):
        metrics.AGENTS.labels(state).set(number)
    metrics.CLASHES.set(len(coordinator.fleet.clashing()))

    root_expiry = load_certificate(coordinator.registrar.authority.root).not_valid_after_utc.timestamp()
    expiries = {"root": root_expiry, "coordinator": certificate.expires, "agent": first_expiry}
    for holder, expiry in expiries.items():
        metrics.EXPIRY.labels(holder).set(expiry or float("inf"))
