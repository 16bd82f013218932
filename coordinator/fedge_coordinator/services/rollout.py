"""What agents call about promoted models. An agent reaches only the files of its own lineup."""

from grpc import StatusCode

from fedge.blob import CHUNK_BYTES
from fedge.errors import BadInput
from fedge.link.identity import Subject
from fedge.v1 import rollout_pb2 as pb
from fedge.v1.fleet_pb2 import Chunk
from fedge_coordinator.services.access import Context, Service, allow, read
from fedge_coordinator.store.members import AGENT

_MAX_LABELS_BYTES = 8192


class RolloutService(Service):
    @allow(AGENT)
    async def Sync(self, holdings: pb.Holdings, context: Context, caller: Subject) -> pb.Lineup:
        if pb.Holdings(labels=holdings.labels).ByteSize() > _MAX_LABELS_BYTES:
            raise BadInput(f"an agent's labels have at most {_MAX_LABELS_BYTES} bytes")
        return self._coordinator.rollouts.sync(caller, holdings)

    @allow(AGENT)
    async def Fetch(self, _: object, context: Context, caller: Subject) -> None:
        rollouts, blob = self._coordinator.rollouts, None
        with self._counted(caller):
            while want := await read(context):
                version = rollouts.ordered_version(caller, want.assignment)
                if version and not (blob and blob.digest == want.digest):
                    blob = await rollouts.file(version, want.digest)
                if not (version and blob):
                    await context.abort(StatusCode.NOT_FOUND, "that file is not part of this agent's lineup")
                if want.length > CHUNK_BYTES or want.offset + want.length > blob.size:
                    raise BadInput("that range is too long, or lies outside the file")
                await context.write(Chunk(data=blob.read(want.offset, want.length)))
