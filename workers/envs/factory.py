"""Builds a user's env from any of the ways to name one."""

import contextlib
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from paramserver.core.comm.messages import Recipe
from paramserver.core.errors import InputError
from paramserver.core.system import extras, imports
from workers.envs import atari, refusals, registry, slime_volley
from workers.envs.fingerprint import Fingerprint, is_importable
from workers.envs.layers import all_layers, has_agents, holds_single_envs
from workers.envs.signatures import modernised, unknown_arguments

_EXTRAS = {"mujoco": "mujoco", "box2d": "box2d", "opencv": "atari"}
_ATARI_TIME_LIMIT = 27_000
_FRAMES = "rgb_array"
# The arguments that `gymnasium.make` keeps for itself.
_OF_MAKE = ("max_episode_steps", "disable_env_checker")


class Factory:
    """Calling it gives a new env with the API of Gymnasium, of its vector envs or of PettingZoo."""

    def __init__(self, recipe: bytes) -> None:
        self.recipe, self._draws = recipe, False
        # The class or the function that got the arguments at the latest try.
        self._maker: Any = None
        try:
            plan: Recipe = cloudpickle.loads(recipe)
        except (ImportError, AttributeError) as error:
            for name in imports.OWN_PACKAGES:
                if name in str(error) and (file := imports.hidden_module(name)):
                    raise imports.clash(name, file) from None
            raise InputError(
                f"an explorer cannot load the env: {error}. Put its code where every rank can "
                "import it."
            ) from None
        self._env, self._kwargs, self.time_limit, specs, self._two_sided = plan
        # Code that came by value is read before any env is built, which may change what it uses.
        self.code, self._registered = Fingerprint(), dict[str, Fingerprint]()
        for packed in specs:
            with contextlib.suppress(ImportError, AttributeError):  # It may never be asked for.
                registry.register(spec := cloudpickle.loads(packed))
                if callable(spec.entry_point):
                    self._registered[spec.id] = Fingerprint()
                    self._registered[spec.id].add(spec.entry_point)
        if not isinstance(self._env, str):
            self.code.add(self._env)
        elif ":" in self._env:
            module, attribute = self._env.split(":", 1)
            self.code.add_source(module, attribute)
        self.code.add(self._kwargs)
        self._fingerprint: str | None = None

    def fingerprint(self, env: Any) -> str:
        """Of the code of the first env that this factory has built."""
        if self._fingerprint is None:
            for layer in all_layers(env):
                self.code.add_class(type(layer), getattr(layer, "unwrapped", layer) is layer)
            name = getattr(getattr(env, "spec", None), "id", None)
            if isinstance(name, str) and (spec := gymnasium.registry.get(name)):
                self.code.add([spec.kwargs, spec.max_episode_steps])
                if isinstance(spec.entry_point, str) and ":" in spec.entry_point:
                    module, attribute = spec.entry_point.split(":", 1)
                    self.code.add_source(module, attribute)
                elif name in self._registered and not is_importable(spec.entry_point):
                    self.code.add(str(self._registered[name]))
                else:
                    self.code.add(spec.entry_point)
            self._fingerprint = str(self.code)
        return self._fingerprint

    @property
    def opens_window(self) -> bool:
        return bool(self._kwargs.get("render_mode") == "human")

    def ask_for_frames(self) -> None:
        self._draws = True

    def __call__(self) -> Any:
        env = self._checked()
        if self._draws:  # Also where the factory had no argument for it.
            inside = getattr(env.unwrapped, "envs", ()) if holds_single_envs(env) else ()
            for one in (env, *inside):
                with contextlib.suppress(AttributeError):
                    getattr(one, "unwrapped", one).render_mode = _FRAMES
        return env

    def _make_drawing(self) -> Any:
        # It may take no such argument. Any other TypeError comes again.
        with contextlib.suppress(TypeError):
            return self._make({**self._kwargs, "render_mode": _FRAMES})
        return self._make(self._kwargs)

    def _checked(self) -> Any:
        try:
            env = self._make_drawing() if self._draws else self._make(self._kwargs)
        except TypeError:
            own = [name for name in self._kwargs if name not in _OF_MAKE or callable(self._env)]
            if not (wrong := unknown_arguments(self._maker, own)):
                raise
            raise InputError(f"the env takes no argument {wrong[0]}. Check env_kwargs.") from None
        except gymnasium.error.DependencyNotInstalled as error:
            extra = next((e for word, e in _EXTRAS.items() if word in str(error).lower()), None)
            fix = f" {extras.install_extra(extra)}" if extra else f" {error}"
            raise InputError(f"{self._env} needs a package that is missing.{fix}") from None
        if atari.is_vector(env):
            env.close()
            with atari.unclipped_vectors():
                env = self._make(self._kwargs)
        try:
            refusals.refuse_supersuit_vectors(env)
            refusals.refuse_running_statistics(env)
        except InputError:
            with contextlib.suppress(Exception):
                env.close()
            raise
        if isinstance(env, gymnasium.vector.VectorEnv) or has_agents(env):
            return env
        if hasattr(env, "step_async"):
            env.close()
            raise InputError(
                "the env factory returned a vector env that is not Gymnasium's. Return a "
                "gymnasium.vector.VectorEnv, or a single env and set envs_per_explorer."
            )
        if not all(hasattr(env, a) for a in ("reset", "step", "observation_space", "action_space")):
            raise InputError(
                f"the env factory returned a {type(env).__name__}. Return an env that has reset, "
                "step, observation_space and action_space."
            )
        env = modernised(env)
        return slime_volley.two_player(env) if self._two_sided else env

    def _make(self, given: dict[str, Any]) -> Any:
        env = self._env
        if isinstance(env, str) and ":" in env:
            where, _, name = env.partition(":")
            module = imports.module(where, env)
            if name.isidentifier() and not registry.versions(name):
                env = imports.function(env)
            else:
                env = getattr(module, name) if callable(getattr(module, name, None)) else name
        if callable(env):
            self._maker = env
            return env(**given)
        if isinstance(env, str):
            registry.import_add_on(env)
            if (old := registry.old_gym_spec(env)) is not None:
                self.time_limit = self.time_limit or old.max_episode_steps
                maker = old.entry_point
                self._maker = maker = maker if callable(maker) else imports.function(maker)
                return maker(**{**old.kwargs, **given})
            env = registry.spec_of(env)
        if str(env.entry_point).startswith("ale_py"):
            self.time_limit = self.time_limit or _ATARI_TIME_LIMIT
            return atari.make(env, given)
        kwargs = dict(given)
        asked = kwargs.pop("max_episode_steps", None)
        self.time_limit = self.time_limit or asked or env.max_episode_steps
        # Our own checks go further than those of Gymnasium's checker.
        kwargs = {"disable_env_checker": True, **kwargs}
        try:
            return gymnasium.make(env, max_episode_steps=self.time_limit, **kwargs)
        except TypeError:
            maker = env.entry_point
            self._maker = maker if callable(maker) else load_env_creator(maker)
            raise
