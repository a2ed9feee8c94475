"""Demonstrations that are stored as arrays: an `.npz` file, or a Minari dataset."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from learner.demos.source import MASKS, Source, Steps, nested
from paramserver.core.errors import InputError
from paramserver.core.spaces.actions import ActionLayout
from paramserver.core.spaces.observations import ObservationLayout
from paramserver.core.system import extras, resources

_LAYOUT = (
    "It needs observations, next_observations, actions, rewards, terminations and truncations, "
    "with a row for each step, and observations/KEY or actions/KEY for each part of a Dict."
)


def load(
    source: str, layout: ObservationLayout, actions: ActionLayout, mask_key: str | None
) -> Source:
    """`mask_key` is where the env's observation has its masks."""
    if not source.endswith(".npz") and not Path(source).is_file():
        dataset = _minari(source)
        episodes = dataset.iterate_episodes()
        return Source(dataset.total_steps, (_minari_steps(one, mask_key) for one in episodes))
    steps = _npz(source, layout, actions, mask_key)
    return Source(np.size(steps["rewards"]), iter([steps]))


def _npz(
    path: str, layout: ObservationLayout, actions: ActionLayout, mask_key: str | None
) -> Steps:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > resources.ram() // 4:
            raise InputError(
                f"{path} unpacks to {size / 2**30:.1f} GiB, over a quarter of memory. Keep fewer "
                "steps in it, or give the job more memory."
            )
        with np.load(path, allow_pickle=False) as file:
            if "acs" in file:
                raise InputError(
                    f"{path} has the layout of OpenAI baselines, which holds pickles. If you trust "
                    "it, convert it with: paramserver convert-demos FILE NEW.npz --env ID"
                )
            return _npz_steps(file, layout, actions, mask_key)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"in {path}, {error.args[0]}. {_LAYOUT}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz of plain arrays ({error}). {_LAYOUT}") from None


def _npz_steps(
    file: Any, layout: ObservationLayout, actions: ActionLayout, mask_key: str | None
) -> Steps:
    steps = {name: file[name] for name in ("rewards", "terminations", "truncations")}
    steps["infos"] = {key[6:]: file[key] for key in file if key.startswith("infos/")}
    paths = [("actions", *part.path) for part in actions.parts]
    for name, masks in zip(("observations", "next_observations"), MASKS, strict=True):
        steps[masks] = file[masks] if masks in file else _below(file, f"{name}/{mask_key}")
        paths += [(name, *leaf.path) for leaf in layout.leaves]
    steps |= nested({path: file["/".join(map(str, path))] for path in paths})
    return steps


def _below(file: Any, name: str) -> Any:
    """The array of this name, or the arrays of its parts side by side, or None."""
    parts = [file[key] for key in sorted(file) if key == name or key.startswith(f"{name}/")]
    return np.hstack([part.reshape(len(part), -1) for part in parts]) if parts else None


def _minari(name: str) -> Any:
    try:
        import minari

        return minari.load_dataset(name)
    except ImportError:
        raise InputError(
            f"{name} is not a file, so check the path. A Minari id needs the package minari. "
            + extras.install_extra("minari")
        ) from None
    except (OSError, ValueError, TypeError):
        raise InputError(
            f"{name} is neither a file nor a Minari dataset on this machine. Check the path, or "
            f"run: minari download {name}"
        ) from None


def _minari_steps(episode: Any, mask_key: str | None) -> Steps:
    count = len(episode.rewards)
    infos = (episode.infos or {}).items()
    masks = episode.observations[mask_key] if mask_key else dict(infos).get("action_mask")
    return {
        "action_masks": jax.tree.map(lambda x: x[:-1], masks),
        "next_action_masks": jax.tree.map(lambda x: x[1:], masks),
        "observations": jax.tree.map(lambda x: x[:-1], episode.observations),
        "next_observations": jax.tree.map(lambda x: x[1:], episode.observations),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": episode.terminations,
        "truncations": episode.truncations,
        "infos": {
            k: v[-count:] for k, v in infos if isinstance(v, np.ndarray) and v.dtype != object
        },
    }
