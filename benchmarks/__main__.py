"""Every benchmark in turn, each in a process of its own.

    python -m benchmarks [NAME ...]

It needs the packages in benchmarks/requirements.txt. `gpu` runs only when it is named.
"""

import subprocess
import sys

NAMES = (
    "execution",
    "sweep",
    "replaying",
    "memory",
    "objects",
    "reducing",
    "minifier",
    "scaling",
    "jitted",
    "parsing",
    "verdicts",
)

for name in sys.argv[1:] or NAMES:
    print(f"\n## {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
