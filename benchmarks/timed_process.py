"""A contender in a process of its own. Several can compile side by side, and then be timed in turns."""

import json
import statistics
import subprocess
import sys

MARK = "= "
"""What begins an answer. Libraries print other lines to the same stream."""
REPEATS = 3


class TimedProcess:
    """Starts `script`, which calls `serve`. If the script fails, every later figure is None."""

    def __init__(self, name, script, *arguments, environment=None):
        command = [sys.executable, script, json.dumps(arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self._name, self._ready, self._failed = name, False, False

    def _answer(self):
        for line in self._process.stdout:
            if line.startswith(MARK):
                return json.loads(line.removeprefix(MARK))
        print(f"{self._name} failed, as shown above. Its figures are left out.", file=sys.stderr)
        self._failed = True
        return None

    def wait(self):
        """Wait until the script has compiled everything, and return whether it has."""
        if not self._ready:
            self._ready = True
            self._answer()
        return not self._failed

    def measure(self, name, *arguments):
        """Return the result of one of the script's functions, as `serve` describes."""
        if not self.wait():
            return None
        print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
        return self._answer()

    def close(self):
        self._process.communicate()


def serve(*functions, once=()):
    """Report that this process is ready, and then answer `measure` until the input ends.

    The answer is the median of a few calls. A function in `once` is called once, and may return any JSON.
    """
    by_name = {function.__name__: function for function in (*functions, *once)}
    print(f"\n{MARK}0", flush=True)
    for name, *arguments in map(json.loads, sys.stdin):
        calls = (by_name[name](*arguments) for _ in range(REPEATS))
        answer = next(calls) if by_name[name] in once else float(statistics.median(calls))
        print(f"\n{MARK}{json.dumps(answer)}", flush=True)
