"""Takes one version from the coordinator to the shelf: fetched, verified, scored, and compared with the current one."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.onnx_files import external
from fedge.serving.tolerance import is_within
from fedge.settings.built_in import task_version
from fedge.v1.rollout_pb2 import Release
from fedge.worker.device_state import DeviceState
from fedge.worker_messages import Fault, Report, Request, WorkFailed
from fedge_agent.job_folder import Code, unpack_code
from fedge_agent.models.fetching import Fetcher
from fedge_agent.models.resources import NotForThisDevice, NotYet, Resources
from fedge_agent.models.shelf import Findings, Shelf, Shelved

log = logging.getLogger(__name__)

_RUNNER = "fedge.serving.trial:TrialRunner"
# int8 must take less than this share of the time: a smaller gain may be noise, and is not worth any accuracy.
_INT8_TIME = 0.9


class Trial:
    """`run` may be called again after any failure, and goes on with what it has."""

    def __init__(
        self, resources: Resources, shelf: Shelf, release: Release, on_state: Callable[[str, str], None]
    ) -> None:
        self._resources, self._shelf, self._release, self._on_state = resources, shelf, release, on_state
        self._fetcher = Fetcher(resources, release, lambda done: on_state("fetching", done))
        self._is_personal, self._worker_key = "weights" in release.files, f"{release.job} (model {shelf.name})"
        self._job_code: Code | None = None
        # Each run finds these anew.
        self._folder, self._files, self._unscored = Path(), dict[str, Path](), ""
        self._current: Shelved | None = None

    async def run(self) -> None:
        release = self._release
        self._check_may_start()
        self._folder = await in_thread(self._shelf.incoming, release.id)
        # With no data to read, none of the job's code is fetched or run.
        self._unscored = self._why_no_data() if release.metric else "there is no metric to go by"
        runs_code = self._is_personal or not self._unscored
        self._code = await self._fetch_code() if runs_code else Code(self._folder, "", "", "", "")
        names = [*(["weights"] if self._is_personal else ["model", "reference"]), *["schema"] * runs_code]
        self._files = {name: await self._fetcher.fetch(name, self._folder) for name in names}
        self._on_state("checking", "")
        async with self._resources.work_turn:
            # The owner may have had a change of mind since.
            if runs_code:
                await self._fetch_code()
            self._current = self._shelf.current
            try:
                made, findings = await self._examine()
            finally:
                self._resources.workers.end(self._worker_key)
        await in_thread(self._shelf.add, release.id, release.number, made, findings)

    def _check_may_start(self) -> None:
        resources, config = self._resources, self._resources.config()
        if not resources.takes(self._shelf.name):
            raise NotForThisDevice("its owner does not take this model; see `models` in agent.toml")
        if self._is_personal and not (self._release.dataset in config.datasets and self._kept()):
            raise NotForThisDevice("the model is personal, and this device has not trained its private part")
        if (
            reason := resources.limits.forbids
            or resources.limits.too_hot
            or (self._is_personal and self._why_no_data())
        ):
            raise NotYet(reason)

    async def _fetch_code(self) -> Code:
        if not self._job_code:
            packed = await self._fetcher.fetch("bundle", self._folder)
            self._job_code = await in_thread(
                unpack_code, await in_thread(Blob.from_file, packed), self._folder / "code"
            )
        code, config = self._job_code, self._resources.config()
        if refusal := config.refusal(code.task, code.digest, self._resources.state_dir, "fedge-agent"):
            raise NotYet(refusal)
        if self._release.task_version != task_version(code.task):
            self._unscored = f"its version of the built-in task {code.task!r} is not the model's"
            if self._is_personal:
                raise NotYet(f"{self._unscored}; upgrade the older")
        return code

    def _why_no_data(self) -> str:
        if not (path := self._resources.config().datasets.get(self._release.dataset)):
            return "it lacks the dataset"
        return "" if path.exists() else "the path of its dataset does not exist; run `fedge-agent doctor` there"

    async def _examine(self) -> tuple[Path, Findings]:
        """The folder to shelve, and what was found."""
        model = await self._build()
        await self._call("verify", ["reference"], model=model)
        findings = await self._score(model, calibrates=self._release.int8)
        if self._release.int8 and findings.score is None:
            findings.reason += ", so int8 was not tried"
        elif self._release.int8:
            model, findings = await self._choose_precision(model, findings)
        await self._compare(model, findings)
        demands, release = self._resources.config().privacy, self._release
        findings.is_confidential = self._code.privacy.is_on or demands.secure_aggregation or bool(demands.min_cohort)
        if findings.is_confidential and findings.score is not None and findings.current_score is not None:
            scores = findings.score, findings.current_score
            findings.is_worse = not is_within(*scores, release.lower_is_better, release.tolerance)
        return model.parent, findings

    async def _build(self) -> Path:
        model = await in_thread(self._new_place, "float")
        if self._is_personal:
            self._files |= {"model": self._files["weights"], "reference": self._folder / "reference"}
            if not (kept := self._kept()):
                raise NotForThisDevice("this device no longer has the model's private part")
            self._files["kept"], outputs = kept, {"result": model, "reference": self._files["reference"]}
            await self._call("export", ["model", "schema", "kept"], outputs, metadata=dict(self._release.metadata))
        else:
            # Linked, so that a trial that is cut short needs no second download.
            await in_thread(os.link, self._files["model"], model)
        await in_thread(external.unpack, model, model)
        return model

    async def _score(self, model: Path, **options: Any) -> Findings:
        metric = self._release.metric
        if self._unscored:
            return Findings(reason=f"not scored: {self._unscored}")
        if self._code.privacy.is_differential or self._resources.config().privacy.max_epsilon:
            return Findings(reason="not scored: differential privacy withholds all metrics")
        try:
            report = await self._call("score", ["schema"], model=model, metric=metric, **options)
        except WorkFailed as error:
            # Unreadable data or a missing package says nothing against the model, which needs neither.
            if error.fault not in (Fault.UNFIT, Fault.DATA):
                raise
            log.warning("model %s: cannot score it: %s", self._shelf.name, error.in_full)
            return Findings(reason=f"not scored: {error}"[:500])
        if "score" in report.metrics:
            return Findings(metric, samples=report.samples, score=report.metrics["score"])
        why = f"the task gives no {metric} for an ONNX file here" if report.samples else "it has no test data"
        return Findings(reason=f"not scored: {why}")

    async def _choose_precision(self, model: Path, findings: Findings) -> tuple[Path, Findings]:
        release, small = self._release, await in_thread(self._new_place, "int8")
        try:
            await self._call(
                "quantise", ["schema"], {"result": small}, model=model, metric=release.metric, calibrates=True
            )
            times = await self._time(float=model, int8=small)
            speed = f"{times['float'] / times['int8']:.2g}x as fast"
            if times["int8"] > _INT8_TIME * times["float"]:
                return model, replace(findings, reason=f"kept float: int8 is only {speed}")
            in_int8 = await self._score(small)
        except (WorkFailed, KeyError) as error:
            log.warning("model %s: int8 failed: %s", self._shelf.name, getattr(error, "in_full", error))
            return model, replace(findings, reason="kept float: it cannot be quantised here; see the agent's log")
        before, after = findings.score or 0.0, math.nan if in_int8.score is None else in_int8.score
        if not is_within(after, before, release.lower_is_better, release.tolerance):
            return model, replace(findings, reason=f"kept float: int8 loses too much {release.metric}")
        return small, replace(in_int8, int8=True, reason=f"int8 is {speed} as float")

    async def _compare(self, model: Path, findings: Findings) -> None:
        current = self._current
        try:
            times = await self._time(new=model, **({"current": current.model} if current else {}))
            findings.seconds, findings.current_seconds = times.get("new"), times.get("current")
            if current and findings.score is not None:
                findings.current_score = await self._score_current(current, model)
        except WorkFailed as error:
            # A current model that no longer works must not keep its own replacement out.
            log.warning("model %s: cannot compare with the current version: %s", self._shelf.name, error.in_full)
        if findings.score is not None and not math.isfinite(findings.score):
            if findings.current_score is None or math.isfinite(findings.current_score):
                raise FedgeError(f"its {findings.metric} on this device's test data is {findings.score}")
            findings.score, findings.reason = None, f"not scored: its data gives {findings.metric} no value"
        if findings.current_score is not None and not math.isfinite(findings.current_score):
            findings.current_score = None

    async def _score_current(self, current: Shelved, model: Path) -> float | None:
        """On today's data, or, if it reads other columns or knows other classes, as it scored when it came."""
        score = (await self._score(current.model, like=model)).score
        return current.findings.score if score is None and current.findings.metric == self._release.metric else score

    async def _time(self, **models: Path) -> dict[str, float]:
        report = await self._call("time", ["reference"], models={key: str(path) for key, path in models.items()})
        return {key: seconds for key, seconds in report.metrics.items() if 0 < seconds < math.inf}

    async def _call(self, kind: str, inputs: list[str], outputs: Mapping[str, Path] = {}, **options: Any) -> Report:
        resources, release = self._resources, self._release
        if resources.limits.forbids:
            raise NotYet(resources.limits.forbids)
        readable = [self._folder, *([self._current.folder] if self._current else [])]
        await resources.work_turn.take()
        worker = resources.workers.get(self._worker_key, self._code, resources.config(), _RUNNER, readable)
        resources.work_turn.worker = worker
        request = Request(kind, release.round, {k: str(v) if isinstance(v, Path) else v for k, v in options.items()})
        files = {name: self._files[name] for name in inputs}
        return await worker.call(request, files, outputs, release.stall_seconds, gives_up=True)

    def _kept(self) -> Path | None:
        kept = DeviceState(self._resources.state_dir, self._release.job)
        return kept.starting_point(self._release.kept_round).path

    def _new_place(self, name: str) -> Path:
        shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / name).mkdir()
        return self._folder / name / external.MODEL_NAME
