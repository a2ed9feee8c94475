"""How the kernels are compiled. `setup.py` runs this, so it needs only the standard library."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("c/*.c"))
# There is a library for each, the quickest first, with the processor's flags that it needs.
INSTRUCTION_SETS = {
    "avx512_bf16": ("avx2", "fma", "avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_bf16"),
    "avx512": ("avx2", "fma", "avx512f", "avx512dq", "avx512bw", "avx512vl"),
    "avx2": ("avx2", "fma"),
}
# Zig's wheel has a C compiler, so no system package is needed. The old glibc suits any cluster.
ZIG = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-linux-gnu.2.17", "-O2", "-s"


def library_path(instructions: str) -> Path:
    return FOLDER / f"_{instructions}.so"


def build(instructions: str, target: Path, compiler: Sequence[str] = ZIG) -> None:
    features = [f"-m{flag.replace('_', '')}" for flag in INSTRUCTION_SETS[instructions]]
    options = ["-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-math-errno"]
    subprocess.run([*compiler, *options, *features, *map(str, SOURCES), "-o", target], check=True)
