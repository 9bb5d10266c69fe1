import json
import re
import shutil
import subprocess
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from agentserve.server.settings.model import Settings, load_settings
from tests.support.processes import ROOT

COMPOSE = ROOT / "deploy/compose.yaml"
RESOURCES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))


def of_kind(kind):
    return [resource for resource in RESOURCES if resource["kind"] == kind]


def settings_from(variables, monkeypatch, tmp_path):
    (tmp_path / "secret").write_text("postgresql://agents@db/agents")
    for variable, value in variables.items():
        assert variable.removeprefix("AGENTSERVE_").removesuffix("_FILE").lower() in Settings.model_fields
        monkeypatch.setenv(variable, str(tmp_path / "secret") if variable.endswith("_FILE") else value)
    return load_settings({})


def test_the_manifest(monkeypatch, tmp_path):
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)
    pod = of_kind("Deployment")[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = settings_from(
        {entry["name"]: entry["value"] for entry in container["env"]}, monkeypatch, tmp_path
    )
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.grace
    assert [port["containerPort"] for port in container["ports"]] == [settings.port, settings.grpc_port]

    web, rpc = of_kind("Ingress")
    hosts = [ingress["spec"]["rules"][0]["host"] for ingress in (web, rpc)]
    assert hosts == [urlsplit(url).hostname for url in (settings.public_url, settings.public_grpc_url)]
    assert (
        int(web["metadata"]["annotations"]["nginx.ingress.kubernetes.io/proxy-read-timeout"])
        > settings.timeout
    )


def test_the_manifest_s_parts_name_each_other():
    labels = of_kind("Deployment")[0]["spec"]["template"]["metadata"]["labels"]
    assert of_kind("PodDisruptionBudget")[0]["spec"]["selector"]["matchLabels"] == labels
    services = {service["metadata"]["name"]: service["spec"] for service in of_kind("Service")}
    reached = []
    for ingress in of_kind("Ingress"):
        for path in ingress["spec"]["rules"][0]["http"]["paths"]:
            name, port = path["backend"]["service"].values()
            assert port["name"] in [each["name"] for each in services[name]["ports"]]
            reached.append((path["path"], port["name"], services[name].get("selector")))
    assert reached == [("/", "http", labels), ("/metrics", "http", None), ("/", "grpc", labels)]


@pytest.mark.slow
def test_the_systemd_units(monkeypatch, tmp_path):
    service = (ROOT / "deploy/agentserve.service").read_text()
    settings = settings_from(
        dict(re.findall(r"^Environment=(AGENTSERVE_\w+)=(.*)", service, re.M)), monkeypatch, tmp_path
    )
    assert int(re.search(r"^TimeoutStopSec=(\d+)", service, re.M)[1]) > settings.grace
    (tmp_path / "agentserve.service").write_text(
        service.replace("/opt/agent/.venv/bin/agentserve", "/bin/true")
    )
    shutil.copy(ROOT / "deploy/agentserve.socket", tmp_path)
    done = subprocess.run(
        ["systemd-analyze", "verify", *tmp_path.glob("agentserve.*")], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "agentserve" not in done.stderr  # an unknown key is only warned of


def test_the_compose_file_s_settings(monkeypatch, tmp_path):
    agent = yaml.safe_load(COMPOSE.read_text())["services"]["agent"]
    agent["environment"]["AGENTSERVE_STORE"] = re.sub(
        r"\$\{.*\}", "secret", agent["environment"]["AGENTSERVE_STORE"]
    )
    assert (
        int(agent["stop_grace_period"][:-1])
        > settings_from(agent["environment"], monkeypatch, tmp_path).grace
    )


@pytest.mark.slow
def test_compose_accepts_the_file(monkeypatch, tmp_path):
    monkeypatch.setenv("POSTGRES_PASSWORD", "secret")
    monkeypatch.setenv("APP", str(tmp_path))
    command = ["docker-compose", "-f", COMPOSE, "config", "--format", "json"]
    services = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["services"]
    assert (set(services), services["agent"]["deploy"]["replicas"]) == (
        {"agent", "proxy", "postgres", "mosquitto"},
        2,
    )
    assert services["agent"]["build"]["context"] == str(tmp_path)
    store = "postgresql://{POSTGRES_USER}:{POSTGRES_PASSWORD}@postgres/{POSTGRES_DB}"
    assert services["agent"]["environment"]["AGENTSERVE_STORE"] == store.format(
        **services["postgres"]["environment"]
    )
