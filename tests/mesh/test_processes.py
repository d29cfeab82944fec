"""Two processes joined over loopback, with two devices each."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_two_processes_decode_save_and_train_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.mesh.process", str(port)]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [subprocess.Popen([*command, index, tmp_path], **options) for index in "01"]
    try:
        assert [process.wait(timeout=1200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    first, second = (json.loads((tmp_path / f"{index}.json").read_text()) for index in "01")
    assert first == second
    assert first["shares"] == [pytest.approx(0.51, abs=0.01)] * 3
    for family in ("dense", "hybrid"):
        assert first[family]["drafted"] == first[family]["plain"]
        assert first[family]["accepted"] > 1.3
    assert first["streamed"][0] == first["streamed"][1]
    assert first["served"]["bits"] == first["dense"]["plain"]
    assert len(set(first["saved"])) == 1
    assert json.loads((tmp_path / "run" / "training.json").read_text())["history"][-1]["step"] == 4
