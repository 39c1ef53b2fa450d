"""Run contenders in processes of their own: many compile at once, and each is timed alone."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, cast

type Figures = dict[str, Any]
_TRIES = 20
_ONE_CORE = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Worker:
    def __init__(self, row: str, contender: str, kernels: bool) -> None:
        self.row, self.contender = row, contender
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contender", row, contender, *["--kernels"] * kernels],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | _ONE_CORE,
            start_new_session=True,
        )
        self._input, self._output = cast(IO[str], self._process.stdin), cast(IO[str], self._process.stdout)

    def fileno(self) -> int:
        """Readable once the contender has compiled, or has failed to."""
        return self._output.fileno()

    def signal(self, number: int) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, number)

    def measure(self, let_others_run: Callable[[], None]) -> Figures:
        self.signal(signal.SIGCONT)
        if self._output.readline():
            print(file=self._input, flush=True)
        for _ in range(_TRIES):
            if (line := self._output.readline()) != "{}\n":
                break
            let_others_run()
            print(file=self._input, flush=True)
        else:
            line = '{"failed": "another process is using the GPU"}'
        self.signal(signal.SIGKILL)
        self._process.wait()
        with self._log:
            self._log.seek(0)
            return dict(json.loads(line)) if line else {"failed": self._log.read()[-2000:]}


def side_by_side(
    pairs: Sequence[tuple[str, str]], jobs: int, kernels: bool, time_limit: float
) -> Iterator[tuple[str, str, Figures]]:
    waiting, running, deadline = list(pairs), list[Worker](), time.monotonic() + time_limit

    def signal_all(number: int) -> None:
        for worker in running:
            worker.signal(number)

    def stop_again() -> None:
        signal_all(signal.SIGCONT)
        time.sleep(0.05)
        signal_all(signal.SIGSTOP)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                running.append(Worker(*waiting.pop(0), kernels))
            for ready in select.select(running, [], [], 1)[0]:
                running.remove(ready)
                signal_all(signal.SIGSTOP)
                yield ready.row, ready.contender, ready.measure(stop_again)
            signal_all(signal.SIGCONT)
    finally:
        signal_all(signal.SIGKILL)
    for row, contender in [(worker.row, worker.contender) for worker in running] + waiting:
        yield row, contender, {"failed": "out of time"}
