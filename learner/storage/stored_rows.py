"""Rows from files, in the form that a run needs: its own, another run's, or demonstrations."""

import itertools
from collections.abc import Iterator

import numpy as np

from learner.replay import demos
from learner.replay.origin import added_back
from learner.storage import checkpoints
from learner.storage.checkpoints import Checkpoint, Say
from paramserver.core.arrays import Columns
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.errors import InputError
from paramserver.core.formats import files
from paramserver.core.spaces import observations


def own(source: Checkpoint, plan: RunPlan) -> Iterator[Columns]:
    """Rows without columns for masks get them from their observations, if those hold the masks."""
    policy = plan.policies[0]
    leaves = policy.layout.under([policy.env.mask_key]) if policy.agent is None else []
    holds_masks = leaves and sum(leaf.space.size for leaf in leaves) == policy.actions.choices
    for rows in source.rows():
        for prefix in ("", "next_") if holds_masks and "mask" not in rows else ():
            mask = np.hstack([rows[f"{prefix}vector"][:, leaf.span] != 0 for leaf in leaves])
            rows[f"{prefix}mask"] = mask | ~policy.actions.playable(mask)[:, None]
        yield rows


def borrowed(source: Checkpoint, plan: RunPlan) -> Iterator[Columns]:
    """Another run's replay, as this run's explorers would have sent it."""
    theirs, ours = source.manifest.plan.policies[0], plan.policies[0]
    for rows in own(source, plan):
        rows = added_back(rows, source.manifest.parts.replay.origin)
        # PPO stores its draws, which the env got clipped. A carry means nothing to other weights.
        rows["action"] = ours.actions.clipped(rows["action"])
        rows.pop("carry", None)
        for old, new in zip(theirs.layout.leaves, ours.layout.leaves, strict=True):
            for column in () if new.column == "vector" else (new.column, f"next_{new.column}"):
                images = observations.fitted(rows[column], 1, *new.image_shape[:2])
                if new.levels != old.levels:
                    images = np.rint(images * np.float32(new.levels / old.levels))
                rows[column] = images
        yield rows


def require_masks(source: Checkpoint, plan: RunPlan) -> None:
    if any("mask" not in rows for rows in itertools.islice(own(source, plan), 1)):
        raise InputError(
            f"the env has action masks, but the replay in {source.folder.parent} has none. "
            "Leave replay_from out, or collect that replay with masks."
        )


def demonstrations(
    plan: RunPlan, last: Checkpoint | None, masked: bool, say: Say
) -> tuple[Columns, bool]:
    """The rows of `demos`, if any, and whether they are new or the copy in the run's folder."""
    if (source := plan.settings.demos) is None:
        return {}, False
    lost, policy = None, plan.policies[0]
    if last and last.manifest.plan.settings.demos == source:
        try:
            return checkpoints.read_rows(last.folder / checkpoints.DEMOS), False
        except files.DamagedFileError:
            lost = f"{last.folder / checkpoints.DEMOS} is damaged or missing"
    try:
        rows = demos.read(source, policy.layout, policy.actions, masked, policy.env.mask_key)
    except InputError as error:
        raise InputError(f"{lost}, and {error} Or add --unset demos.") if lost else error from None
    if lost:
        say(f"{lost}, so the demonstrations were read again from {source}.")
    return rows, True
