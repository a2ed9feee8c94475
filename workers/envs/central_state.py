"""What a central critic reads beside an agent's own observation."""

from typing import Any

from paramserver.core.arrays import Columns
from paramserver.core.comm.messages import EnvSetup
from paramserver.core.spaces import padding
from paramserver.core.spaces.env_description import CENTRAL
from paramserver.core.spaces.observations import ObservationLayout


class CentralState:
    """It is read once for each step, and copied to the columns after each agent's own."""

    def __init__(self, setups: list[EnvSetup]) -> None:
        (space,) = setups[0].central
        self._layout = ObservationLayout(space)
        self._columns = self._layout.empty(1)
        wholes = [ObservationLayout(*setup.spaces, space) for setup in setups]
        self._wholes = [(whole, whole.empty(0)) for whole in wholes]

    def read_state(self, state: Any) -> None:
        self._layout.write({CENTRAL: {"agent": 0, "state": state}}, self._columns, 0)

    def read_observations(self, observations: list[Any]) -> None:
        """Those of absent agents are None, and count as zeros."""
        self._columns, whole = self._layout.empty(1), {CENTRAL: {"state": observations}}
        for leaf in self._layout.leaves[1:]:
            if observations[leaf.path[2]] is not None:
                leaf.write(whole, self._columns, 0)
        self._layout.check(self._columns["vector"])

    def write(self, places: list[int], into: Columns, row: int) -> None:
        """For the agents at `places`."""
        *images, vector = self._columns.values()
        for place in places:
            whole, example = self._wholes[place % len(self._wholes)]
            *own_images, own_vector = padding.crop(into, example).values()
            first = whole.width - self._layout.width
            own_vector[row + place, first:] = vector[0]
            own_vector[row + place, first] = place
            for column, image in zip(reversed(own_images), reversed(images), strict=False):
                column[row + place] = image[0]
