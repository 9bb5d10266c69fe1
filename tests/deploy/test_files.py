import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from agentserve.server.settings.model import Settings, load_settings
from tests.support.processes import ROOT

COMPOSE = ROOT / "deploy/compose.yaml"
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())


def settings_from(variables, monkeypatch, tmp_path):
    (tmp_path / "secret").write_text("redis://redis")
    for variable, value in variables.items():
        assert variable.removeprefix("AGENTSERVE_").removesuffix("_FILE").lower() in Settings.model_fields
        monkeypatch.setenv(variable, str(tmp_path / "secret") if variable.endswith("_FILE") else value)
    return load_settings({})


def test_the_manifest(monkeypatch, tmp_path):
    for resource in (DEPLOYMENT, SERVICE):
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)
    pod = DEPLOYMENT["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = settings_from(
        {entry["name"]: entry["value"] for entry in container["env"]}, monkeypatch, tmp_path
    )
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.grace
    assert [port["containerPort"] for port in container["ports"]] == [settings.port, settings.grpc_port]


def test_the_compose_file_s_settings(monkeypatch, tmp_path):
    agent = yaml.safe_load(COMPOSE.read_text())["services"]["agent"]
    assert (
        int(agent["stop_grace_period"][:-1])
        > settings_from(agent["environment"], monkeypatch, tmp_path).grace
    )


@pytest.mark.slow
def test_compose_accepts_the_file():
    command = ["docker-compose", "-f", COMPOSE, "config", "--format", "json"]
    services = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["services"]
    assert (set(services), services["agent"]["deploy"]["replicas"]) == (
        {"agent", "proxy", "redis", "mosquitto"},
        2,
    )
