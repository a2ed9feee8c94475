"""An env may give its first action mask at any step. The replay gets its columns then."""

from collections.abc import Mapping
from typing import Any

from learner.replay import ring
from learner.replay.sampler import Sampler
from paramserver.core.arrays import Columns


class LateMasks:
    def __init__(self, sampler: Sampler, choices: list[int], saved: Mapping[str, Any]) -> None:
        """`choices` are those of each policy's actions."""
        self._sampler, self._choices = sampler, choices
        # For each policy, whether it is known to get masks.
        self.given: list[bool] = list(saved.get("masked") or [False] * len(choices))

    def complete(self, rows: Columns) -> Columns:
        """An explorer's rows, with masks if and only if the replay has them."""
        found = [rows[name] for name in ring.MASKS if name in rows]
        if found and "mask" not in self._sampler.buffer.schema:
            self._sampler.add_masks(self._choices)
        for masks in found if not all(self.given) else ():
            # Agents share the columns, so only a mask that forbids something is surely an agent's.
            for policy in set((rows["env"][~masks.all(axis=1)] % len(self.given)).tolist()):
                self.given[policy] = True
        schema = self._sampler.buffer.schema
        missing = {name: schema[name] for name in ring.MASKS if name in schema and name not in rows}
        return rows | ring.complete(rows, missing) if missing else rows
