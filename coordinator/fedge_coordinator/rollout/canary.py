"""Who tries a version first, and whether it goes on. `decide` is a function of what the devices have reported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from fedge.seeds import derive_seed
from fedge.serving.tolerance import is_within
from fedge.text import count, duration, listing
from fedge_coordinator.model_versions import Device, RolloutPolicy, TrialReport, Version

# A prediction that takes no more than this much longer is not slower: clocks and caches vary by as much.
_NOISE_SECONDS = 0.001
# The search for canaries with test data ends once this many for each seat have turned out to have none.
_UNSCORED_PER_SEAT = 3


@dataclass(frozen=True)
class Decision:
    # The version's: "canary" while it is open.
    state: str
    reason: str
    invite: Sequence[Device] = ()


def decide(version: Version, devices: Sequence[Device], elapsed: float) -> Decision:
    """`devices` are those that the version selects. A canary that cannot answer gives its seat to the next in line."""
    policy, asked = version.policy, [device for device in devices if device.id in version.canaries]
    if failed := [device for device in asked if device.trial(version).state == "failed"]:
        return Decision("rolled_back", f"it failed on {_with_reasons(version, failed)}")
    line, compares = _line(version, devices)
    # Rounded first, since 0.07 * 100 is over 7.
    seats = min(max(1, math.ceil(round(policy.canary * len(devices), 6))), len(line))
    ready = [device for device in asked if device.trial(version).state == "ready"]
    answered = [device for device in ready if not compares or _has_judged(device.trial(version))]
    busy = [device for device in asked if device.is_online and device.trial(version).is_under_way]
    has_given_up = len(ready) - len(answered) >= _UNSCORED_PER_SEAT * max(seats, 1)
    unasked = [] if has_given_up else [device for device in line if device.id not in version.canaries]
    invite = [device for device in unasked if device.is_online][: max(0, seats - len(answered) - len(busy))]
    silent = [device for device in asked if device.trial(version).state not in ("ready", "skipped")]
    # Some may be away for good, so half of the seats will do once nobody is left at work.
    is_enough = 2 * len(answered) >= seats or not (silent or unasked)
    is_late = elapsed > policy.deadline
    if (answered and (is_late or len(answered) >= seats)) or (ready and is_enough and not busy and not invite):
        return _judge(policy, [device.trial(version) for device in ready])
    if asked and not (ready or silent or unasked):
        return Decision("rolled_back", f"no device can try it: {_with_reasons(version, asked)}")
    awaited = _with_reasons(version, [*busy, *invite] or [*silent, *unasked]) or "a device that it selects"
    if is_late:
        return Decision("rolled_back", f"no canary could judge it in {duration(policy.deadline)}; it awaited {awaited}")
    return Decision("canary", f"{len(answered)} of {max(seats, 1)} canaries in; waiting for {awaited}", invite)


def _line(version: Version, devices: Sequence[Device]) -> tuple[list[Device], bool]:
    """Who may be a canary, in an order that all of a model's versions share, and whether they can compare scores."""
    dataset = version.contents.dataset
    able = [device for device in devices if dataset in device.datasets and device.holding.running]
    compares = bool(version.policy.metric and able)

    def place(device: Device) -> tuple[bool, int]:
        return dataset not in device.datasets, derive_seed("canary", version.name, device.name)

    return sorted(able if compares else devices, key=place), compares


def _judge(policy: RolloutPolicy, trials: Sequence[TrialReport]) -> Decision:
    findings = [_judge_scores(policy, trials), _judge_verdicts(policy, trials), _judge_speed(policy, trials)]
    on = f"on {count(len(trials), 'device')}"
    if faults := [words for is_good, words in findings if not is_good]:
        return Decision("rolled_back", f"{on}, {', and '.join(faults)}")
    return Decision("live", f"{on} it passed its checks; {'; '.join(filter(None, (words for _, words in findings)))}")


def _judge_scores(policy: RolloutPolicy, trials: Sequence[TrialReport]) -> tuple[bool, str]:
    """Each test sample has the same weight, so a device with five of them cannot turn a model back by chance."""
    if not (compared := list(filter(_is_compared, trials))):
        if any(map(_has_judged, trials)):
            return True, ""
        if not policy.metric:
            return True, "there was no metric to compare"
        is_scored = any(trial.score is not None for trial in trials)
        return True, "there was no current model to compare with" if is_scored else "none could score it"
    weights = [trial.samples for trial in compared]
    score = fmean([trial.score or 0 for trial in compared], weights)
    before = fmean([trial.current_score or 0 for trial in compared], weights)
    words = f"{policy.metric} went from {before:.4g} to {score:.4g} over {count(sum(weights), 'sample')}"
    if is_within(score, before, policy.lower_is_better, policy.tolerance):
        return True, words
    return False, f"{words}, which is beyond the tolerance of {policy.tolerance:g}"


def _judge_verdicts(policy: RolloutPolicy, trials: Sequence[TrialReport]) -> tuple[bool, str]:
    """Of the devices whose scores `[privacy]` keeps from the coordinator."""
    if not (verdicts := [trial.is_worse for trial in trials if trial.is_worse is not None]):
        return True, ""
    words = f"{sum(verdicts)} of {len(verdicts)} that keep their scores found its {policy.metric} worse"
    return 2 * sum(verdicts) < len(verdicts), words


def _judge_speed(policy: RolloutPolicy, trials: Sequence[TrialReport]) -> tuple[bool, str]:
    """By the median device, so that one that was busy does not decide."""
    times = [(trial.seconds, trial.current_seconds) for trial in trials if trial.seconds and trial.current_seconds]
    if not times:
        return True, ""
    seconds, before = median(new for new, _ in times), median(old for _, old in times)
    words = f"a prediction went from {before * 1000:.3g} ms to {seconds * 1000:.3g} ms"
    slower = sum(new > policy.max_slowdown * old and new - old > _NOISE_SECONDS for new, old in times)
    if 2 * slower <= len(times):
        return True, words
    return False, f"{words}, over {policy.max_slowdown:g} times as long"


def _has_judged(trial: TrialReport) -> bool:
    return _is_compared(trial) or trial.is_worse is not None


def _is_compared(trial: TrialReport) -> bool:
    return trial.samples > 0 and trial.score is not None and trial.current_score is not None


def _with_reasons(version: Version, devices: Sequence[Device]) -> str:
    def about(device: Device) -> str:
        trial = device.trial(version)
        if not device.is_online and trial.state not in ("failed", "skipped"):
            return f"{device.name} (offline)"
        return f"{device.name} ({trial.state if trial.is_under_way else trial.reason})"

    return listing(map(about, devices))
