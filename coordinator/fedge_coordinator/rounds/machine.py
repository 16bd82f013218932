"""The round machine for each kind of `who`."""

from fedge.exchange.script import Ask
from fedge.exchange.who import BestEffort, Buffer, Sample, SecretDraw
from fedge.settings.job import JobSettings
from fedge_coordinator.rounds.attendance import Attendance
from fedge_coordinator.rounds.gather import Gather
from fedge_coordinator.rounds.once import AskingOnce, Drawing
from fedge_coordinator.rounds.sampling import Buffering, Sampling


def machine_for(job: JobSettings, ask: Ask, attendance: Attendance) -> Gather:
    match who := ask.who:
        case Buffer():
            return Buffering(job, ask, who, attendance)
        case Sample():
            return Sampling(job, ask, who, attendance)
        case BestEffort():
            return AskingOnce(job, ask, who, attendance)
        case SecretDraw():
            return Drawing(job, ask, who, attendance)
