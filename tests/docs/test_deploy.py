import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from chatspan.core import Gateway
from support.gateway import clean_environment
from support.programs import require

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"


def test_compose_gives_both_nodes_all_that_their_settings_need(tmp_path):
    needed = re.findall(r"\$\{(\w+):\?", (DEPLOY / "compose.yaml").read_text())
    env = clean_environment(**dict.fromkeys(needed, f"1:{'a' * 20}"))
    command = [require("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)[
        "services"
    ]
    assert services["node-a"]["environment"] == services["node-b"]["environment"]
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}

    (tmp_path / ".env").write_text(
        "".join(f"{k}={v}\n" for k, v in services["node-a"]["environment"].items())
    )
    setup = Gateway(config=shutil.copy(DEPLOY / "chatspan.toml", tmp_path)).setup
    assert list(setup.channels) == ["telegram"] and setup.config.store.startswith("postgresql://")


def test_the_unit_is_valid_and_hardened(tmp_path):
    analyze, unit = require("systemd-analyze"), tmp_path / "chatspan.service"
    text = (DEPLOY / unit.name).read_text().replace("/opt/chatspan/bin/chatspan", sys.executable)
    unit.write_text(text)
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", unit], check=True)
