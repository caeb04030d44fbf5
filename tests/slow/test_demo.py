import re
import subprocess
import sys

import pytest


@pytest.mark.timeout(400)
def test_demo_on_a_local_cluster():
    command = [sys.executable, "-m", "dask", "gang", "demo"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    row = r"^(\S+) +([\d.]+) s +([\d.]+) s +([\d.]+) +([\d.]+) +workers (.*)$"
    trainings = [
        (float(start), float(end), float(score), float(alone), set(where.split(", ")))
        for _, start, end, score, alone, where in re.findall(row, output, re.MULTILINE)
    ]
    assert len(trainings) == 5
    for index, (start, end, score, alone, workers) in enumerate(trainings):
        assert score > 0.9 and abs(score - alone) < 0.03
        for other_start, other_end, _, _, others in trainings[:index]:
            together = max(start, other_start) < min(end, other_end)
            assert not (together and workers & others)
    # Which of the later trainings overlap depends on their speed. The first two start together.
    assert output.index("runaway  has its workers") < output.index("xgb-1    is done")
    story = output[output.index("is interrupted") :]
    assert "next     has its workers" in story
    assert "~" not in output and "[LightGBM]" not in output

    detached = output[output.index("outlives its client") :]
    assert "closed. The job is waiting" in detached
    assert re.search(r"attempt 0: .*RuntimeError.*round 7", detached)
    assert re.search(r"attempt 1: .*round 4.*round 12", detached)
    assert float(re.search(r"at most ([\d.]+\d)", detached)[1]) < 1e-5
