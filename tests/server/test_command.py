"""`jaxspec serve` in a process of its own, which starts away from the checkout."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from jaxspec.cli import main
from tests.server import checkpoint

pytest.importorskip("jaxspec.server.app")


@pytest.mark.slow
def test_the_server_answers_on_loopback_and_drains_on_sigterm(tmp_path):
    flags = "--random-weights --draft none --port 0 --batch 1 --max-context 2048".split()  # noqa: SIM905
    command = [
        sys.executable,
        "-m",
        "jaxspec",
        "serve",
        "--target",
        checkpoint.write(tmp_path),
        *flags,
    ]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "serving" in line).split()[-1]
            assert address.startswith("http://127.0.0.1:")
            body = {"prompt": "the", "max_tokens": 2000, "ignore_eos": True, "stream": True}
            body["stream_options"] = {"include_usage": True}
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(
                f"{address}/completions", json.dumps(body).encode(), headers
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                server.send_signal(signal.SIGTERM)
                events = reply.read().decode().split("data: ")[1:]
            assert events[-1].strip() == "[DONE]"
            assert json.loads(events[-2])["usage"]["completion_tokens"] == 2000
            assert server.wait(120) == 0
        finally:
            server.kill()


def test_a_port_in_use_is_reported_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--target", "missing", "--port", str(taken.getsockname()[1])]) == 2
    assert "already in use" in capsys.readouterr().err
