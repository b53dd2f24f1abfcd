"""Runs tasks against a deadline. Each has its own process, since a CUDA error outlives its call."""

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .ledger import FAILED, PASSED, SKIPPED, UNFINISHED, Ledger


@dataclass(frozen=True)
class Task:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    seconds: float = math.inf  # so that one that hangs leaves time for the next
    once: bool = True  # having passed, it does not run again
    gate: bool = False  # the stage goes on only if it passes
    refusal: str | None = None  # output which, like a missing program, means "not on this machine"


Wave = Sequence[Task]  # tasks that may run side by side


class Process:
    """A task's process and its children. It writes to a file, which unlike a pipe cannot block."""

    def __init__(self, task: Task, deadline: float) -> None:
        self.task, self.start, self.output = task, time.monotonic(), ""
        self._deadline = min(deadline, self.start + task.seconds)
        self._file, self._read = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._process = subprocess.Popen(
            task.command,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(task.variables),
            stdin=subprocess.DEVNULL,
            stdout=self._file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def poll(self) -> tuple[list[str], str | None]:
        """The lines that it has printed since the last call, and its result once it has one."""
        status = self._process.poll()
        over = status is not None or time.monotonic() > self._deadline
        unread = os.fstat(self._file.fileno()).st_size - self._read
        data = os.pread(self._file.fileno(), unread, self._read)
        data = data if over else data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        self.output += (text := data.decode(errors="replace"))
        lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
        if not over:
            return lines, None
        self.stop()
        if self.task.refusal and re.search(self.task.refusal, self.output):
            return lines, SKIPPED
        if status:
            lines.append(f"exit status {status}")
        return lines, UNFINISHED if status is None else FAILED if status else PASSED

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold on to it
            self._process.wait(2)
        self._file.close()


class Runner:
    def __init__(self, ledger: Ledger, cores: int, mirror: Path | None = None) -> None:
        self._ledger, self._cores, self._mirror = ledger, cores, mirror
        self._folder, self._start = ledger.path.parent, time.monotonic()
        self._mirrored: dict[str, list[tuple[int, int]]] = {}

    def stage(self, waves: Iterable[Wave], deadline: float) -> dict[str, str]:
        """Returns each task's result."""
        passed = self._ledger.passed("task")
        results: dict[str, str] = {}
        for wave in waves:
            results |= {t.name: PASSED if t.once and t.name in passed else UNFINISHED for t in wave}
            results |= self._run([task for task in wave if results[task.name] != PASSED], deadline)
            if any(task.gate and results[task.name] != PASSED for task in wave):
                break
        return results

    def say(self, *lines: str) -> None:
        text = "".join(f"{line}\n" for line in lines)
        with (self._folder / "log.txt").open("a") as log:
            log.write(text)
        self._update_mirror()
        print(text, end="", flush=True)

    def _run(self, waiting: list[Task], deadline: float) -> dict[str, str]:
        running: list[Process] = []
        results = {}
        try:
            while running or (waiting and time.monotonic() < deadline):
                while waiting and len(running) < self._cores and time.monotonic() < deadline:
                    task = waiting.pop(0)
                    try:
                        running.append(Process(task, deadline))
                        self._tell(task, ["started"])
                    except OSError as error:
                        self._tell(task, [str(error)])
                        results[task.name] = self._end(task, SKIPPED if task.refusal else FAILED, 0)
                time.sleep(0.05)
                for process in list(running):
                    task, (lines, result) = process.task, process.poll()
                    self._tell(task, lines)
                    if result:
                        running.remove(process)
                        seconds = time.monotonic() - process.start
                        results[task.name] = self._end(task, result, seconds)
        finally:
            for process in running:
                process.stop()
        return results

    def _tell(self, task: Task, lines: list[str]) -> None:
        elapsed = time.monotonic() - self._start
        self.say(*(f"{elapsed:4.0f}s {task.name} | {line}" for line in lines))

    def _end(self, task: Task, result: str, seconds: float) -> str:
        self._ledger.add(task=task.name, result=result, seconds=round(seconds, 1))
        self._tell(task, [f"{result} after {seconds:.0f} s"])
        return result

    def _update_mirror(self) -> None:
        """The mirror stays small and flat: of a subfolder it gets the JSON lines, as one file."""
        if self._mirror is None or self._mirror.resolve() == self._folder.resolve():
            return
        self._mirror.mkdir(parents=True, exist_ok=True)
        for path in self._folder.iterdir():
            if path.suffix == ".partial":
                continue
            name = f"{path.name}.jsonl" if path.is_dir() else path.name
            parts = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
            version = [(stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, parts)]
            if version != self._mirrored.get(name, []):
                (self._mirror / name).write_bytes(b"".join(map(Path.read_bytes, parts)))
                self._mirrored[name] = version
