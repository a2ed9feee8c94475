"""Where the frames of a shown episode go: a window or a video file."""

import ctypes.util
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from paramserver.core.arrays import Array
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.system import extras

# Players cannot keep to a quicker GIF, and H.264 needs an even width and height.
_FORMATS = {
    ".mp4": ("libx264", "yuv420p", "pad=ceil(iw/2)*2:ceil(ih/2)*2"),
    ".gif": (
        "gif",
        "pal8",
        "fps='min(source_fps,50)',split[a][b];[a]palettegen=stats_mode=single[p];"
        "[b][p]paletteuse=new=1:dither=none",
    ),
}
_SMALLEST_WINDOW = 400


class Closed(Exception):
    """The user has closed the window."""


def has_display() -> bool:
    named = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    return sys.platform != "linux" or any(os.environ.get(name) for name in named)


def require_window(fix: str) -> Any:
    if not has_display():
        raise InputError(f"there is no screen to open a window on. {fix}")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    return extras.require("pygame", "play", "a window")


def prepare_drawing() -> None:
    """Lets MuJoCo and pygame draw without a screen or a sound card. Call it before they load."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if not has_display():
        os.environ["SDL_VIDEODRIVER"] = "dummy"
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        has_osmesa = ctypes.util.find_library("OSMesa")
        os.environ.setdefault("MUJOCO_GL", "osmesa" if has_osmesa else "egl")


class Window:
    def __init__(self, title: str, fix: str = "") -> None:
        self._pygame, self._title = require_window(fix), title
        self._surface: Any = None
        self._due = 0.0

    def show(self, frame: Array, fps: float) -> None:
        pygame, image = self._pygame, self._pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        if self._surface is None:
            zoom = max(_SMALLEST_WINDOW // max(image.get_size()), 1)
            try:
                self._surface = pygame.display.set_mode([n * zoom for n in image.get_size()])
            except pygame.error as error:
                raise InputError(f"cannot open a window: {error}. Check DISPLAY.") from None
            pygame.display.set_caption(self._title)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise Closed
        self._surface.blit(pygame.transform.scale(image, self._surface.get_size()), (0, 0))
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = time.monotonic() + 1 / fps
        pygame.display.flip()

    def close(self) -> None:
        self._pygame.display.quit()


class Video:
    """The file appears, whole, with `save`."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"a video must end in .mp4 or .gif, and {path} does not. Rename it.")
        self._ffmpeg = extras.require("imageio_ffmpeg", "play", "a video")
        self._path, self._folder = path, tempfile.TemporaryDirectory()
        self._draft = Path(self._folder.name, f"draft{path.suffix.lower()}")
        self._writer: Any = None

    def show(self, frame: Array, fps: float) -> None:
        if self._writer is None:
            codec, pixels, filters = _FORMATS[self._draft.suffix]
            self._shape = frame.shape
            self._writer = self._ffmpeg.write_frames(
                str(self._draft),
                frame.shape[1::-1],
                fps=fps,
                codec=codec,
                pix_fmt_out=pixels,
                macro_block_size=1,
                ffmpeg_log_level="error",
                output_params=["-vf", filters],
            )
            self._writer.send(None)
        if frame.shape != self._shape:
            raise InputError(f"the env's frames changed from {self._shape} to {frame.shape}.")
        self._writer.send(np.ascontiguousarray(frame))

    def save(self) -> None:
        self._writer.close()
        files.save(self._path, self._draft.read_bytes())

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._folder.cleanup()


Screen = Window | Video
