"""Finished measurements, in a file of `results/`."""

import json
import sys
from pathlib import Path

from paramserver.core.formats import files

FOLDER = Path(__file__).with_name("results")


class Kept:
    """It reads its file before each write, since other processes may measure beside this one."""

    def __init__(self, name):
        self._path, self.found = FOLDER / f"{name}.json", {}
        self._read()

    def add(self, key, measure):
        if key not in self.found:
            print(f"Measuring {key}", file=sys.stderr, flush=True)
            result = measure()
            self._read()
            self.found[key] = result
            self._write()

    def drop(self, text):
        for key in [key for key in self.found if text in key]:
            del self.found[key]
        self._write()

    def _read(self):
        self.found.clear()
        self.found.update(json.loads(self._path.read_text()) if self._path.exists() else {})

    def _write(self):
        lines = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in self.found.items())
        files.replace(self._path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
