"""Run Python with these arguments, and print its seconds and peak megabytes. What it says goes to stderr.

On Linux a child's peak starts from its parent's, so the parent must be this small process.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status)
