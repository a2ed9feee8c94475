"""What a run would do, found without any ranks."""

from learner.setup import effort, planner
from learner.setup.run_setup import RunSetup
from learner.setup.user_code import UserCode
from paramserver.client import requests
from paramserver.core.env_slot import EnvSlot
from workers.envs import kinds
from workers.envs.factory import Factory

MACHINE = planner.Machine(explorers=1, ram=16 * 2**30)


def described(request):
    env = kinds.build(Factory(request.job.recipe), EnvSlot(0, False), 0)
    env.close()
    return env.description


def set_up(env, machine=MACHINE, **given):
    request = requests.training({"env": env, **given}).request
    return RunSetup(effort.plan(request, described(request), machine), UserCode(request.code))


def planned(env, machine=MACHINE, **given):
    return set_up(env, machine, **given).plan
