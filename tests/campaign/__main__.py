"""From the `tests` folder: python -m campaign [--seed N] [--kills N] [--messages N] [--store URL]"""

import argparse
import asyncio
import logging
import tempfile
import time
from pathlib import Path

from .judge import WRONGS
from .run import Campaign

parser = argparse.ArgumentParser(prog="python -m campaign")
parser.add_argument("--seed", type=int, default=1, help="it fixes the plan; timing still varies")
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--messages", type=int, default=20_000, help="on each platform")
parser.add_argument("--store", metavar="URL", help="an empty PostgreSQL database; without it, SQLite")
options = parser.parse_args()

logging.getLogger("aiohttp.server").disabled = True  # the fakes complain of writing to a killed client
folder, began = Path(tempfile.mkdtemp(prefix="chatspan-campaign-")), time.monotonic()
print(f"The gateway's settings and log are in {folder}", flush=True)
campaign = Campaign(folder, **vars(options))
results, wrongs = asyncio.run(campaign.run())
tables = {"kills": campaign.kills, "other faults": campaign.faults}
for title, counts in tables.items():
    print(f"\n{counts.total()} {title}", *(f"{n:8} {name}" for name, n in sorted(counts.items())), sep="\n")
for name, counts in results.items():
    print(f"\n{name}", *(f"{counts[row]:8} {row}" for row in dict.fromkeys([*counts, *WRONGS])), sep="\n")
print("", *wrongs[:50], f"{len(wrongs)} things went wrong, in {time.monotonic() - began:.0f} s.", sep="\n")
raise SystemExit(bool(wrongs))
