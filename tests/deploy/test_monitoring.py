"""A real Prometheus, with the shipped configuration, watches a real fleet."""

import json
import re
import shutil
import subprocess
import time
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedge.link.channel import client_options, credentials
from fedge.link.identity import Identity
from fedge_admin.loopback import free_port_pair
from support.commands import eventually
from support.fleet import Fleet
from support.installs import CHECKOUT

MONITORING = CHECKOUT / "deploy/monitoring"
SELECTOR = re.compile(r"\b(?:fedge_\w+|process_\w+|up)\b(?:\{[^}]*\})?")
EVALUATING = """
class Job(Adder):
    def dataset(self, path, split):
        return super().dataset(path, "train")

    def evaluate(self, model, data):
        return {"accuracy": 0.75}
"""


class Prometheus:
    def __init__(self, port):
        self._port = port

    def get(self, path, **parameters):
        url = f"http://127.0.0.1:{self._port}/api/v1/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(url, timeout=30) as reply:
            return json.load(reply)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]


pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.metrics_port = free_port_pair()
        fleet.start("coordinator", "--metrics", f"127.0.0.1:{fleet.metrics_port}")
        yield fleet


@pytest.fixture(scope="module")
def prometheus(fleet, tmp_path_factory):
    """It has watched one agent run a job of three rounds, and take its model."""
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus")
    fleet.enrol("a", {"data": fleet.site("a")})
    fleet.start("a", "--metrics", f"127.0.0.1:{fleet.metrics_port + 1}")
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port_pair()
    config = (MONITORING / "prometheus.yml").read_text().replace("30s", "1s")
    config = re.sub(r":(974[34])", lambda match: f":{fleet.metrics_port + int(match[1]) - 9743}", config)
    (folder / "prometheus.yml").write_text(config)
    shutil.copy(MONITORING / "alerts.yml", folder)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["prometheus", *options], cwd=folder, stderr=log) as server,
    ):
        try:
            eventually(lambda: "Server is ready" in (folder / "log").read_text())
            prometheus = Prometheus(port)
            eventually(lambda: prometheus.values("fedge_rounds_total or fedge_agent_connected") == [0, 1])
            fleet.finish(fleet.submit(EVALUATING, name="adder", rounds=3, agents={"min": 1}))
            eventually(lambda: prometheus.values('fedge_jobs{state="completed"}') == [1])
            fleet.fedge("model", "promote", "adder", "--wait")
            eventually(lambda: prometheus.values('fedge_model_devices{state="running"}') == [1])
            finished = time.time()
            eventually(lambda: min(prometheus.values("timestamp(up)")) > finished)
            yield prometheus
        finally:
            server.kill()


def test_metrics_agree_with_the_job(fleet, prometheus):
    rounds = fleet.show("adder")["rounds"]
    expected = {
        "fedge_rounds_total": 3,
        'fedge_job_round{job_name="adder"}': 3,
        'fedge_job_metric{metric="accuracy"}': 0.75,
        'fedge_job_metric{metric="train_loss"}': rounds[-1]["metrics"]["train_loss"],
        'fedge_payload_bytes_total{direction="up"}': sum(record["bytes_up"] for record in rounds),
        'fedge_phase_seconds_count{phase="train"}': 3,
        'fedge_agents{state="online"}': 1,
        'fedge_enrolments_total{outcome="issued"}': 1,
        "sum(fedge_rejections_total)": 0,
        'fedge_rollouts_total{event="promoted"}': 1,
        'fedge_model_version{model="adder"}': 1,
        'fedge_agent_model_version{model="adder"}': 1,
        'fedge_agent_model_trials_total{outcome="passed"}': 1,
        "fedge_agent_certificate_expiry_timestamp_seconds": Identity.load(
            fleet.folder / "a/identity.toml"
        ).subject.expires,
    }
    assert {query: prometheus.values(query) for query in expected} == {k: [v] for k, v in expected.items()}


def test_every_dashboard_query_has_data(prometheus):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel.get("targets", ())]
    assert len(targets) > 20
    for target in targets:
        found = prometheus.get("query", query=target["expr"].replace("$__rate_interval", "5m"))["result"]
        assert found, target["expr"]
        assert set(re.findall(r"\{\{(\w+)", target["legendFormat"])) <= set(found[0]["metric"]), target


def test_every_alert_reads_real_series_and_is_quiet(prometheus):
    eventually(lambda: all(rule["health"] == "ok" for rule in prometheus.rules()))
    assert len(prometheus.rules()) == (MONITORING / "alerts.yml").read_text().count("- alert:")
    for rule in prometheus.rules():
        selectors = SELECTOR.findall(rule["query"])
        assert selectors, rule["name"]
        for selector in selectors:
            assert prometheus.values(selector), f"{rule['name']}: nothing matches {selector}"
        # With `bool`, a comparison keeps what it would drop, so this is empty only if labels fail to match up.
        keeping = re.sub(r" (==|<|>) ", r" \1 bool ", rule["query"])
        # This server may not have seen a whole minute.
        assert prometheus.values(keeping.replace(":1m]", ":1s]")), rule["name"]
        assert rule["state"] != "firing", rule["name"]


def test_the_docs_list_every_metric(prometheus):
    page = (CHECKOUT / "docs/monitoring.md").read_text()
    served = {name.removesuffix("_total") for name in prometheus.get("metadata") if name.startswith("fedge_")}
    assert set(re.findall(r"(?:^\||`,) `(fedge_\w+?)(?:_total)?(?=`)", page, re.MULTILINE)) == served


def test_both_ports_answer_the_health_check(fleet):
    identity = Identity.load(fleet.profile)
    anonymous = grpc.ssl_channel_credentials(identity.roots.encode())

    def check(port, shown):
        address = f"127.0.0.1:{port}"
        with grpc.secure_channel(address, shown, client_options(address)) as channel:
            return HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status

    assert check(fleet.port, credentials(identity)) == HealthCheckResponse.SERVING
    assert check(fleet.port + 1, anonymous) == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        check(fleet.port, anonymous)
