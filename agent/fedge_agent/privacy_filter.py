"""Puts a job's results through its Guard. Imported only for a job with `[privacy]`, since it loads NumPy."""

import json
import threading
from collections.abc import Callable

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.link.identity import Identity
from fedge.privacy.guard import Guard
from fedge.settings.privacy import Privacy
from fedge.v1 import fleet_pb2 as pb
from fedge.worker_messages import Request
from fedge_agent.job_folder import Finished, JobFolder


class PrivacyFilter:
    def __init__(self, rules: Privacy, folder: JobFolder, identity: Callable[[], Identity]) -> None:
        self._guard, self._folder = Guard(rules, identity().subject.name, identity), folder
        # A withdrawn assignment's thread may still be at it when the next one comes.
        self._lock = threading.Lock()

    def take(self, assignment: pb.Assignment, finished: Finished | None) -> Finished:
        """What may be sent of `finished` work or, without any, the answer to a step of a secure sum. It blocks."""
        options, path = json.loads(assignment.options), self._folder.guarded
        with self._lock:
            if not finished:
                return _finished(assignment, self._guard.answer(options, self._input(assignment, "letter"), path))
            request, result = Request(assignment.kind, assignment.round, options), finished.result
            reply = Reply(
                "",
                result.samples,
                dict(result.metrics),
                result.seconds,
                finished.payload,
                state_was_lost=result.state_was_lost,
            )
            reply = self._guard.release(request, self._input(assignment, "model"), reply, path)
            return _finished(assignment, reply.payload, reply.samples, reply.state_was_lost)

    def _input(self, assignment: pb.Assignment, name: str) -> Blob | None:
        blob = assignment.inputs.get(name)
        return Blob(blob.digest, blob.size, self._folder.source(blob.digest)) if blob else None


def _finished(assignment: pb.Assignment, payload: Blob, samples: int = 0, state_was_lost: bool = False) -> Finished:
    named = pb.Blob(digest=payload.digest, size=payload.size)
    return Finished(
        pb.Result(assignment=assignment.id, samples=samples, payload=named, state_was_lost=state_was_lost), payload
    )
