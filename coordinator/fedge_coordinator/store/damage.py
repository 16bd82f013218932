"""What a damaged blob means for its job or model, and what to do about it."""

from sqlalchemy import func, select

from fedge_coordinator.store.blobs import BlobStore, Damaged, Key
from fedge_coordinator.store.tables import blobs, jobs, rounds

# Round 0 also holds these, which the job needs for as long as it exists.
OF_THE_WHOLE_JOB = ("bundle", "schema", "history")


def explain_job(store: BlobStore, damage: Damaged) -> tuple[str, str]:
    """The problem, and advice."""
    job_id, number, name = damage.key
    last = last_round(store, job_id)
    if last is None or (number == 0 and name in OF_THE_WHOLE_JOB):
        return f"the {name} of job {job_id} is damaged: {damage}", "Restore a backup, or delete the job"
    problem = f"round {number} of job {job_id} is damaged: {damage}"
    if (nearest := _nearest_sound(store, damage.key)) is None:
        return problem, "No other round of it is sound; restore a backup, or delete the job"
    advice = f"The nearest sound round is {nearest}: export or promote it with --round {nearest}"
    if number != last:
        return problem, advice
    is_aborted = store.database.rows(select(jobs.c.state).where(jobs.c.id == job_id)) == [("aborted",)]
    onward = "" if is_aborted else f"go on from it with `fedge job resume {job_id} --from-round {nearest}`, "
    return problem, f"{advice}. Then {onward}restore a backup, or delete the job"


def is_of_an_old_round(store: BlobStore, key: Key) -> bool:
    """Whether the job can go on, and be exported, without it."""
    is_of_the_job = key.version == 0 and key.name in OF_THE_WHOLE_JOB
    return not is_of_the_job and key.version < (last_round(store, key.owner) or 0)


def last_round(store: BlobStore, job_id: str) -> int | None:
    number: int | None = store.database.rows(select(func.max(rounds.c.round)).where(rounds.c.job == job_id))[0][0]
    return number


def _nearest_sound(store: BlobStore, key: Key) -> int | None:
    models = select(blobs.c.version).where(blobs.c.owner == key.owner, blobs.c.name == "model")
    others = [row.version for row in store.database.rows(models) if row.version != key.version]
    for number in sorted(others, key=lambda number: (abs(number - key.version), -number)):
        if not any(store.damage_of(Key(key.owner, number, name)) for name in {"model", key.name}):
            return int(number)
    return None
