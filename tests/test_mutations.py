"""The first cases of mutations.py, which runs 2,000 by itself."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the runner forks after loading torch, and caps memory")
def test_damaged_files_give_a_result_or_a_clean_refusal():
    script = Path(__file__).with_name("mutations.py")
    result = subprocess.run([sys.executable, script, "70"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert counts["result"] + counts["refusal"] == 70 and min(counts["result"], counts["refusal"]) > 10
