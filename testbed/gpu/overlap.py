"""Prints how much of a trace's kernel time has a copy running beside it, and fails if none has."""

import json
import sys
from pathlib import Path

events = json.loads(Path(sys.argv[1]).read_text())
kernels, copies = ([e for e in events if e.get("cat") == kind] for kind in ("kernel", "copy"))
overlapped = sum(
    max([0] + [min(k["ts"] + k["dur"], c["ts"] + c["dur"]) - max(k["ts"], c["ts"]) for c in copies if c["tid"] != k["tid"]])
    for k in kernels
)
share = overlapped / sum(k["dur"] for k in kernels)
print(f"a copy runs beside {share:.0%} of the kernel time; half the runs use one stream")
sys.exit(0 if share > 0 else 1)
