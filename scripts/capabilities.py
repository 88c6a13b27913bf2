"""Prints the table in docs/backends.md from conformance reports: capabilities.py REPORT.json..."""

import json
import sys
from pathlib import Path

runs = [run for path in sys.argv[1:] for run in json.loads(Path(path).read_text())["runs"]]
# One GPU has no peer, and no report of it says that there is such a thing.
names = sorted({"peer", *(name for run in runs for name in run["host_capabilities"])})
print("| backend | mode | ran on | passed | failed | lacks |\n|---|---|---|---|---|---|")
for run in runs:
    statuses = [case["status"] for case in run["cases"]]
    ran_on = ", ".join(filter(None, (run["device"], run["driver"], run["emulation"] and f"**{run['emulation']}**")))
    lacks = ", ".join(name for name in names if name not in run["host_capabilities"])
    print(f"| {run['backend']} | {run['mode']} | {ran_on} | {statuses.count('pass')} | {statuses.count('fail')} | {lacks} |")
