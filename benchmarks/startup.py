"""How long `headrace --help` takes to answer: `python benchmarks/startup.py`. It fails if that is 0.5 s or more."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time

RUNS = 15
LIMIT_SECONDS = 0.5


def median_seconds(*arguments: str) -> float:
    """Of whole processes, after one that fills the caches."""

    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    once()
    return statistics.median(once() for _ in range(RUNS))


def main() -> None:
    print("| Command | Seconds |\n|---|---|")
    print(f"| `python -c pass` | {median_seconds('-c', 'pass'):.2f} |")
    slowest = 0.0
    for command in ("--help", "compare --help", "draw --help"):
        seconds = median_seconds("-m", "headrace", *command.split())
        print(f"| `headrace {command}` | {seconds:.2f} |")
        slowest = max(slowest, seconds)
    if slowest >= LIMIT_SECONDS:
        sys.exit(f"help takes {slowest:.2f} s, and should take less than {LIMIT_SECONDS} s")


if __name__ == "__main__":
    main()
