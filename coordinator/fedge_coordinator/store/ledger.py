"""What differential privacy has cost. A job and all that are warm-started from it share one account."""

import secrets
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, insert, select, update

from fedge_coordinator.rounds.privacy.budget import Spend
from fedge_coordinator.store.database import Database
from fedge_coordinator.store.tables import spending


def open_entry(connection: Connection, job_id: str, source: str | None) -> None:
    """`source` is the job that its weights come from."""
    account = source and connection.scalar(select(spending.c.account).where(spending.c.job == source))
    connection.execute(insert(spending), {"job": job_id, "account": account or job_id, "rounds": 0})


def charge(connection: Connection, job_id: str, rounds: int, terms: Mapping[str, Any]) -> None:
    """In the transaction that commits the round, so that no model is ever there without its cost."""
    values = {"rounds": rounds, "noise": terms["noise"], "sampling": terms["sampling"]}
    connection.execute(update(spending).where(spending.c.job == job_id).values(values))


def spent(database: Database, job_id: str) -> dict[str, Spend]:
    """Each entry of the job's account that has its terms, its own included."""
    account = select(spending.c.account).where(spending.c.job == job_id).scalar_subquery()
    entries = database.rows(select(spending).where(spending.c.account == account, spending.c.noise.is_not(None)))
    return {entry.job: Spend(entry.noise, entry.sampling, entry.rounds) for entry in entries}


def carry_over(later: Database, restored: Database) -> None:
    """Rounds that a restore undoes have been released all the same, so they stay in the account."""
    known = {entry.job: entry.rounds for entry in restored.rows(select(spending))}
    entries = [entry._asdict() for entry in later.rows(select(spending))]
    with restored.transaction() as connection:
        for entry in entries:
            if entry["job"] not in known:
                connection.execute(insert(spending), entry)
            elif entry["rounds"] > known[entry["job"]]:
                _add_lost(connection, entry, entry["rounds"] - known[entry["job"]])


def rewind(connection: Connection, job_id: str, rounds: int) -> None:
    """The job's own entry follows its rounds, so those that it gives up get one of their own."""
    for entry in connection.execute(select(spending).where(spending.c.job == job_id, spending.c.rounds > rounds)).all():
        _add_lost(connection, entry._asdict(), entry.rounds - rounds)
        connection.execute(update(spending).where(spending.c.job == job_id).values(rounds=rounds))


def assume_released(restored: Database, job_id: str, planned_rounds: int) -> bool:
    """For an unfinished job, where nothing is known of the time after the backup. False if it had no terms yet."""
    for entry in restored.rows(select(spending).where(spending.c.job == job_id)):
        if entry.noise is None:
            return False
        with restored.transaction() as connection:
            _add_lost(connection, entry._asdict(), planned_rounds - entry.rounds)
    return True


def _add_lost(connection: Connection, entry: Mapping[str, Any], rounds: int) -> None:
    connection.execute(insert(spending), {**entry, "job": f"{entry['job']}+{secrets.token_hex(4)}", "rounds": rounds})
