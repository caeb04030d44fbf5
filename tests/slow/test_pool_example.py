"""The replay buffer example."""

import re

from clusters import TESTS, python


def test_the_learner_of_the_replay_buffer_example_improves():
    script = TESTS.parent / "examples" / "replay_buffer.py"
    with python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')") as process:
        output = process.stdout.read()
        assert process.wait() == 0
    before, after = map(
        float, re.search(r"([\d.]+) before training, ([\d.]+) after", output).groups()
    )
    assert before > 25 and after < 12
