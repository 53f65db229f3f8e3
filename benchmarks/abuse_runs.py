"""Sends SIGKILL to a run, and to its worker, at random moments, in one output directory."""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from commands import ROOT

sys.path.append(str(ROOT / "tests"))
from helpers.process_kill import kill_after_delay, measure_run_seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="of each target")
    kill_count = parser.parse_args().kills
    rng = random.Random(0)
    errors: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for target in ("run", "worker"):
            run_seconds = measure_run_seconds(Path(temporary_directory))
            delivered_count = 0
            while delivered_count < kill_count:
                killed, new_errors = kill_after_delay(
                    Path(temporary_directory), target, rng.uniform(0, run_seconds)
                )
                delivered_count += killed
                errors.update(f"{error} after a kill of the {target}" for error in new_errors)
            print(
                f"{delivered_count} kills of the {target}; errors so far: {dict(errors) or 'none'}",
                flush=True,
            )
        measure_run_seconds(Path(temporary_directory))
    print("The next run is green.")
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
