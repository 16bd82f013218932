"""Agents, people, tokens and the audit log as `fedge --json` prints them. These read the store, so they block."""

import json
from collections.abc import Collection, Mapping

from fedge.text import timestamp
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.live.fleet import CLASH
from fedge_coordinator.services.views import View
from fedge_coordinator.store.members import Member


def agents(coordinator: Coordinator, resting: Mapping[str, Mapping[str, str]], clashing: Collection[str]) -> list[View]:
    """`resting` has, for each job's name, why each of its resting agents does. `clashing` has members' ids."""
    return [
        {**_agent(coordinator, member, resting), "clash": CLASH if member.id in clashing else ""}
        for member in coordinator.members.listed(are_agents=True).values()
    ]


def people(coordinator: Coordinator) -> list[View]:
    return [
        {"name": member.name, "state": "revoked" if member.revoked else "active", "role": member.role, **_dates(member)}
        for member in coordinator.members.listed(are_agents=False).values()
    ]


def tokens(coordinator: Coordinator) -> list[View]:
    return [
        {
            "id": token.id,
            "role": token.role,
            "uses_left": token.uses_left,
            "expires": timestamp(token.expires),
            "created_by": token.created_by,
        }
        for token in coordinator.members.usable_tokens()
    ]


def audit(coordinator: Coordinator, limit: int) -> list[View]:
    return [
        {"time": timestamp(row.time), "who": row.who, "action": row.action, "target": row.target, "detail": row.detail}
        for row in coordinator.members.audit(limit)
    ]


def _agent(coordinator: Coordinator, member: Member, resting: Mapping[str, Mapping[str, str]]) -> View:
    session = coordinator.fleet.sessions.get(member.name)
    about = {"datasets": [], "labels": {}, "device": "", "version": ""}
    return {
        "name": member.name,
        "state": "revoked" if member.revoked else "online" if session else "offline",
        "sits_out": session.standing.sits_out if session else "",
        "resting": "; ".join(f"job {job}: {why[member.name]}" for job, why in resting.items() if member.name in why),
        **(about | (session.about() if session else json.loads(member.about))),
        "last_seen": timestamp(member.last_seen) if member.last_seen and not session else None,
        **_dates(member),
    }


def _dates(member: Member) -> View:
    return {"joined": timestamp(member.joined), "certificate_expires": timestamp(member.expires)}
