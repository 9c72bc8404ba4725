"""Checks Triptych on this machine's GPUs, and writes one report. It needs no network. See docs/gpu.md.

python -m benchmarks.gpu [PART ...] [--device cpu]      # Linux, after pip install -e '.[benchmarks]'
"""

import argparse
import json
import signal
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gpu.parts import PARTS, Setup
from benchmarks.gpu.report import FAILED, NOT_RUN, UNFINISHED, has_passed, read_records, record_path, report
from benchmarks.gpu.worker import OutOfTime, Worker, WorkerEnded


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="PART", help="such as core, compile or compile/vit; default: all")
    parser.add_argument("--list", action="store_true", help="print the parts, and stop")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at small sizes")
    parser.add_argument("--work", type=Path, help="for report.md and each part's log; default: runs/gpu/DEVICE")
    parser.add_argument("--seconds", type=float, default=450, help="a part is stopped after so many; default: 450")
    parser.add_argument("--jobs", type=int, default=1, help="parts at once, which spoils their timings; default: 1")
    options = parser.parse_args()
    if options.list:
        print(*PARTS, sep="\n")
        parser.exit()
    chosen = {name: [part for part in PARTS if name in (part, part.partition("/")[0])] for name in options.names}
    if unknown := [name for name in chosen if not chosen[name]]:
        parser.exit(2, f"error: there is no part {unknown[0]}: --list shows them.\n")
    if not 0 < options.seconds < 1e6:
        parser.exit(2, f"error: --seconds must be above 0 and below a million, not {options.seconds:g}.\n")
    if options.jobs < 1:
        parser.exit(2, f"error: --jobs must be at least 1, not {options.jobs}.\n")
    options.parts = list(dict.fromkeys(part for parts in chosen.values() for part in parts) or PARTS)
    options.work = options.work or Path("runs/gpu", options.device)
    try:
        (options.work / "parts").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"error: --work takes a folder that can be written: {options.work} ({error.strerror}).\n")
    return options


def run_part(worker: Worker, part: str, log: Path, seconds: float) -> dict[str, Any]:
    """A check that crashes its process fails alone. One that uses up the time leaves the part's others not run."""
    started, checks = time.monotonic(), {}
    deadline = started + seconds
    request = {"part": part, "function": PARTS[part], "log": str(log.resolve())}
    log.write_bytes(b"")

    def ask(check: str | None) -> dict[str, Any]:
        if time.monotonic() >= deadline:
            return {"status": NOT_RUN, "detail": "the part had run out of time"}
        try:
            return worker.ask(request | {"check": check}, deadline)
        except WorkerEnded as error:
            return {"status": UNFINISHED if isinstance(error, OutOfTime) else FAILED, "detail": str(error)}

    listing = ask(None)
    for check in listing.get("checks", ["starting"]):
        checks[check] = found = ask(check) if "checks" in listing else listing
        print(f"{part}, {check}: {found['status']}: {found['detail']}", file=sys.stderr)
    return {"seconds": round(time.monotonic() - started), "checks": checks}


def describe_machine(worker: Worker, jobs: int) -> str:
    try:
        answer = worker.ask({}, time.monotonic() + 300)
    except WorkerEnded as error:
        sys.exit(f"error: torch did not start: {error}.")
    if "status" in answer:
        sys.exit(f"error: {answer['detail']}")
    return answer["machine"] + " **Several parts ran at once, so their times say little.**" * (jobs > 1)


def main() -> None:
    options = parse()
    path, waiting, writing = options.work / "report.md", deque(options.parts), threading.Lock()
    jobs = min(options.jobs, len(waiting))

    def take_parts(worker: Worker) -> None:
        with suppress(IndexError):
            while part := waiting.popleft():
                file = record_path(options.work, part)
                record = {"machine": machine} | run_part(worker, part, file.with_suffix(".log"), options.seconds)
                with writing:
                    file.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
                    path.write_text(report(read_records(options.work)), encoding="utf-8")
                passed[part] = has_passed(record)

    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="runs-", dir=options.work, ignore_cleanup_errors=True))
        setup, passed = Setup(options.device, Path(folder).resolve()), dict.fromkeys(options.parts, False)
        workers = [stack.enter_context(closing(Worker(setup, jobs))) for _ in range(jobs)]
        machine = describe_machine(workers[0], jobs)
        with ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(take_parts, workers))
            finally:  # After an interruption, the parts under way still record the checks that they finished.
                waiting.clear()
                for worker in workers:
                    worker.stop()
    print(path)
    sys.exit(0 if all(passed.values()) else 1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The worker must not be left holding the GPU.
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
