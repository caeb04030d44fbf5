"""What importing the package costs."""

import subprocess
import sys


def test_import_is_light():
    source = "import sys, dask_gang; sys.exit('distributed' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0
