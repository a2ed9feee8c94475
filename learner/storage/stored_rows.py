"""Rows from checkpoints, in the form that a run needs: its own, or another run's."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from learner.replay.origin import added_back
from learner.storage.checkpoints import Checkpoint
from paramserver.core.arrays import Columns
from paramserver.core.config.run_plan import RunPlan
from paramserver.core.errors import InputError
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


def borrowed(source: Checkpoint, pieces: Iterable[Columns], plan: RunPlan) -> Iterator[Columns]:
    """Another run's rows, as this run's explorers would have sent them."""
    theirs, ours = source.manifest.plan.policies[0], plan.policies[0]
    for rows in pieces:
        rows = added_back(rows, source.manifest.parts.replay.origin)
        # PPO stores its draws, which the env got clipped. A carry means nothing to other weights.
        rows["action"] = ours.actions.clipped(rows["action"])
        if source.manifest.plan.settings.env is None:
            rows["action"] = theirs.actions.converted(rows["action"], ours.actions)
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
