import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from chatspan.core import Gateway
from support.programs import require

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"


def filled_in(variable):
    """Its default, or for a required one a value that passes for a token."""
    return variable[2] if variable[1] == "-" else f"1:{'a' * 20}"


def test_compose_gives_both_nodes_all_that_their_settings_need(tmp_path):
    text = (DEPLOY / "compose.yaml").read_text()
    services = yaml.safe_load(re.sub(r"\$\{\w+:([?-])(.*?)}", filled_in, text))["services"]
    assert services["node-a"]["environment"] == services["node-b"]["environment"]
    ports = [port for each in services.values() for port in each.get("ports", ())]
    assert len(ports) == 2 and all(port.startswith("127.0.0.1:") for port in ports)

    (tmp_path / ".env").write_text("".join(f"{k}={v}\n" for k, v in services["node-a"]["environment"].items()))
    setup = Gateway(config=shutil.copy(DEPLOY / "chatspan.toml", tmp_path)).setup
    assert list(setup.channels) == ["telegram"] and setup.config.store.startswith("postgresql://")


def test_the_unit_is_valid_and_hardened(tmp_path):
    analyze, unit = require("systemd-analyze"), tmp_path / "chatspan.service"
    text = (DEPLOY / unit.name).read_text().replace("/opt/chatspan/bin/chatspan", sys.executable)
    unit.write_text(text)
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", unit], check=True)
