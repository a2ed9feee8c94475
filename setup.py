"""Compiles the learner's kernels. If that fails, the package installs without them."""

import runpy
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

kernels = runpy.run_path("learner/kernels/build.py")


class BuildKernels(build_ext):
    """They are plain libraries, which `ctypes` loads."""

    def get_ext_filename(self, fullname):
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext):
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            kernels["build"](target.stem.removeprefix("_"), target)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from error


class Wheel(bdist_wheel):
    """The kernels do not link to Python, so one wheel serves all its versions."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


names = [f"learner.kernels._{name}" for name in kernels["INSTRUCTION_SETS"]]
setup(
    ext_modules=[Extension(name, [], optional=True) for name in names],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": Wheel},
)
