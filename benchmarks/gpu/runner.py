"""Running cases in worker processes, so that one which fails or hangs costs only itself."""

import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import NamedTuple

_CONTEXT = multiprocessing.get_context("spawn")


class Case(NamedTuple):
    title: str
    run: Callable  # It gets a function that adds Markdown to the report. It must be picklable.
    seconds: float  # After this long it counts as hung.
    alone: bool = False  # It needs a process in which nothing has run, or leaves one unfit.


class Report:
    """Each piece is written at once, so a run that is cut short keeps all that it had."""

    def __init__(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("", encoding="utf-8")
        self.path, self.outcomes, self._title, self._start = path, {}, None, time.monotonic()

    def add(self, title, text):
        if title != self._title:
            text = f"## {title} (at {time.monotonic() - self._start:.0f} s)\n\n{text}"
        self._title = title
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n\n")
        print(f"{text}\n", flush=True)

    def end(self, title, outcome, detail=""):
        self.outcomes[title] = outcome
        if outcome != "passed":
            self.add(
                title, f"**{outcome}**" + (f"\n\n```\n{detail[-3000:]}\n```" if detail else "")
            )


class _Worker:
    def __init__(self):
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()
        self.case, self.deadline = None, None

    def stop(self):
        """It leads a process group, which holds whatever it has started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()


def run_cases(cases, report, lanes, end):
    """Run ``lanes`` cases at a time, in their order, until the monotonic clock reaches ``end``."""
    waiting, busy, idle = deque(cases), [], []
    try:
        while busy or (waiting and time.monotonic() < end):
            while waiting and len(busy) < lanes and time.monotonic() < end:
                case = waiting.popleft()
                worker = idle.pop() if idle and not case.alone else _Worker()
                worker.case, worker.deadline = case, min(time.monotonic() + case.seconds, end)
                busy.append(worker)
                worker.pipe.send(case.run)
            soonest = min((worker.deadline for worker in busy), default=0)
            ready = wait([worker.pipe for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in list(busy):
                if (outcome := _hear(worker, worker.pipe in ready, report, end)) is None:
                    continue
                busy.remove(worker)
                # A fault on a GPU can leave its process unable to launch anything.
                if outcome == "passed" and not worker.case.alone:
                    idle.append(worker)
                else:
                    worker.stop()
    finally:
        for worker in (*busy, *idle):
            worker.stop()
    for case in waiting:
        report.end(case.title, "not run")


def _hear(worker, has_spoken, report, end):
    """The outcome of a worker's case, if it has ended."""
    if has_spoken:
        try:
            outcome, text = worker.pipe.recv()
        except (EOFError, ConnectionError):
            worker.process.join(5)
            outcome, text = "crashed", f"exit code {worker.process.exitcode}"
        if outcome is None:
            report.add(worker.case.title, text)
            return None
    elif time.monotonic() < worker.deadline:
        return None
    else:
        outcome, text = "out of time" if worker.deadline == end else "hung", ""
    report.end(worker.case.title, outcome, text)
    return outcome


def _serve(pipe):
    os.setsid()
    with suppress(EOFError):
        while True:
            try:
                pipe.recv()(lambda text: pipe.send((None, text)))
            except EOFError:
                raise
            except BaseException:
                pipe.send(("failed", traceback.format_exc()))
            else:
                pipe.send(("passed", ""))
