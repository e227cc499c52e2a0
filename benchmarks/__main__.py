"""Every benchmark, one after another: `python -m benchmarks [--quick]`."""

import os
import platform
import subprocess
import sys
from pathlib import Path

print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}", flush=True)
names = [path.stem for path in sorted(Path(__file__).parent.glob("[a-z]*.py")) if '"__main__"' in path.read_text()]
codes = [subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]]).returncode for name in names]
sys.exit(max(codes))
