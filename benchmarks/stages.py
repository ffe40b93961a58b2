"""Runs commands against a deadline, and keeps a summary and an archive of what they showed."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import tarfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import journal

ROOT = Path(__file__).resolve().parents[1]
PASSED, FAILED, NOT_REACHED = "passed", "FAILED", "not reached"
WORDS = {"planned": NOT_REACHED, "started": "cut short"}
MOST_NAMES = 10  # of one stage in the summary; its journal has them all


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    needs: str | None = None  # a module
    alarm: str | None = None  # a pattern that fails the stage if its log has it
    resumes: bool = False  # whether a new process skips what the journal says has begun


@dataclass(frozen=True)
class Outcome:
    verdict: str
    reason: str = ""
    seconds: float = 0
    states: dict[str, str] = field(default_factory=dict)

    def describe(self, stage: str) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        lines = [f"{stage:18}{self.seconds:4.0f} s  {self.verdict}{reason}"]
        groups: dict[str, Counter[str]] = {}
        for name, state in self.states.items():
            file = name.partition("::")[0] if "::" in name else "cases"
            groups.setdefault(file, Counter())[WORDS.get(state, state)] += 1
        for file, counts in sorted(groups.items()):
            lines.append(f"{file}: " + ", ".join(f"{n} {word}" for word, n in counts.items()))
        for wanted in ("failed", "started"):
            names = [name for name, state in self.states.items() if state == wanted]
            lines += [f"{WORDS.get(wanted, wanted)}: {name}" for name in names[:MOST_NAMES]]
        return "\n    ".join(lines)


class Runner:
    """Stages write into `folder`, and `archive` gets a copy of it after each step."""

    def __init__(self, folder: Path, archive: Path, environment: dict[str, str]) -> None:
        self.folder, self.archive, self.environment = folder, archive, environment
        self.outcomes: dict[str, Outcome] = {}
        self._deadline = 0.0
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        archive.parent.mkdir(parents=True, exist_ok=True)

    def passed(self, name: str) -> bool:
        return name in self.outcomes and self.outcomes[name].verdict == PASSED

    def status(self) -> int:
        verdicts = {outcome.verdict for outcome in self.outcomes.values()}
        return 1 if FAILED in verdicts else 3 if NOT_REACHED in verdicts else 0

    def step(self, stages: list[Stage], deadline: float) -> None:
        """Runs the stages side by side, until `time.monotonic()` reaches the deadline."""
        self._deadline = deadline
        try:
            with ThreadPoolExecutor() as pool:
                try:
                    list(pool.map(self._run, stages))
                finally:
                    self._deadline = 0  # An interrupt must end the stages too.
        finally:
            self.save()

    def save(self) -> None:
        lines = [outcome.describe(name) + "\n" for name, outcome in self.outcomes.items()]
        (self.folder / "summary.txt").write_text("".join(lines))
        with tarfile.open(self.archive, "w:gz") as archive:
            archive.add(self.folder, self.folder.name)

    def _run(self, stage: Stage) -> None:
        self.outcomes[stage.name] = outcome = self._outcome(stage)
        print(outcome.describe(stage.name), flush=True)

    def _outcome(self, stage: Stage) -> Outcome:
        start = time.monotonic()
        if start >= self._deadline:
            return Outcome(NOT_REACHED, "out of time")
        if not shutil.which(stage.command[0]):
            return Outcome(NOT_REACHED, f"{stage.command[0]} is not on PATH")
        if stage.needs and not importlib.util.find_spec(stage.needs):
            return Outcome(NOT_REACHED, f"{stage.needs} is not installed")

        log, results = (self.folder / f"{stage.name}.{kind}" for kind in ("log", "jsonl"))
        results.touch()
        states: dict[str, str] = {}
        while True:
            status = self._execute(stage, log, results)
            earlier, states = states, journal.read(results)
            if status:  # The process died by itself, so whatever it was running has failed.
                dead = [name for name, state in states.items() if state == "started"]
                states |= dict.fromkeys(dead, "failed")
                journal.record(dead, "failed", f"The exit status was {status}.", results)
            if not (
                status and stage.resumes and states != earlier and "planned" in states.values()
            ):
                break

        alarm = stage.alarm and re.search(stage.alarm, log.read_text(errors="replace"))
        failed = status or alarm or "failed" in states.values()
        verdict = FAILED if failed else NOT_REACHED if status is None else PASSED
        reason = "out of time" if status is None else f"exit status {status}" if status else ""
        return Outcome(verdict, alarm[0] if alarm else reason, time.monotonic() - start, states)

    def _execute(self, stage: Stage, log: Path, results: Path) -> int | None:
        """Returns the exit status, or None if time ran out."""
        own = {journal.VARIABLE: str(results), "PYTHONUNBUFFERED": "1"}
        with log.open("a") as file:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**os.environ, **self.environment, **stage.environment, **own},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        while (status := process.poll()) is None and time.monotonic() < self._deadline:
            time.sleep(0.05)
        # Workers that outlived their parent would disturb the timings that follow.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return status
