"""The command line, which then prints how many seconds its library call took.

python benchmarks/call.py COMMAND ...
"""

import sys
import time
from typing import Any

import qsurgeon
from qsurgeon.cli import main

name = sys.argv[1]
function = getattr(qsurgeon, name)


def timed(*args: Any, **options: Any) -> Any:
    start = time.perf_counter()
    result = function(*args, **options)
    print(f"library call: {time.perf_counter() - start}")
    return result


setattr(qsurgeon, name, timed)
main()
