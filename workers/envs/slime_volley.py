"""SlimeVolley for two players. The game otherwise moves the left one with a network of its own."""

from typing import Any

_SIDES = ("right", "left")


def two_player(env: Any) -> Any:
    """Any other env, and the game's forms with pixels or a bonus, are returned as they are."""
    legacy = getattr(env, "gym_env", None)
    game = getattr(legacy, "unwrapped", None)
    is_plain = type(game).__name__ == "SlimeVolleyEnv"
    return TwoPlayerSlimeVolley(env, game) if is_plain else env


class TwoPlayerSlimeVolley:
    """With PettingZoo's parallel API. Each player sees the court as if it stood on the right."""

    def __init__(self, env: Any, game: Any) -> None:
        self._env, self._game = env, game
        self.possible_agents, self.agents = list(_SIDES), list(_SIDES)
        self.metadata = {**env.metadata, "name": "SlimeVolley for two"}
        self.render, self.close, self.unwrapped = env.render, env.close, env.unwrapped

    def observation_space(self, agent: str) -> Any:
        return self._env.observation_space

    def action_space(self, agent: str) -> Any:
        return self._env.action_space

    def reset(self, seed: int) -> Any:
        right, _ = self._env.reset(seed=seed)
        self.agents = list(_SIDES)
        return {"right": right, "left": self._game.game.agent_left.getObservation()}, {}

    def step(self, actions: dict[str, Any]) -> Any:
        right, reward, done, info = self._game.step(actions["right"], actions["left"])
        out_of_lives = min(info["ale.lives"], info["ale.otherLives"]) <= 0
        self.agents = [] if done else self.agents
        ends = (dict.fromkeys(_SIDES, end) for end in (out_of_lives, done and not out_of_lives))
        rewards = {"right": float(reward), "left": -float(reward)}
        return {"right": right, "left": info["otherObs"]}, rewards, *ends, {}
