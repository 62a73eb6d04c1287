"""The way of a seed into an environment: through `reset`, wrappers and factories."""

import pytest
from harness import assert_findings, cases, d9mlint, fix, output, write

MAZE = """import gymnasium as gym
class Maze(gym.Env):
    def __init__(self):
        self.action_space = gym.spaces.Discrete(999, seed=0)
        self.observation_space = gym.spaces.Discrete(999)
    def step(self, action):
        return self.np_random.random(), 0, False, False, {}
"""
PROGRAMS = """
--- the seed goes to another stream
    def reset(self, seed=None, options=None):  # finding: unseeded-generator
        import random
        random.seed(seed)
        super().reset()
env = Maze()
env.reset(seed=1)
print(env.step(0))
--- the seed is handed on
    def reset(self, **options):
        super().reset(**options)
env = Maze()
env.reset(seed=1)
print(env.step(0))
--- a wrapper drops it
class Quiet(gym.Wrapper):
    def reset(self, *, seed=None, options=None):  # finding: unseeded-generator
        return self.env.reset(options=options)
env = Quiet(gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 9))
print(env.reset(seed=1))
--- two wrappers hand it on
class Inner(gym.Wrapper):
    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)
class Outer(gym.Wrapper):
    def __init__(self, env):
        gym.Wrapper.__init__(self, env)
    def reset(self, **options):
        return self.env.reset(**options)
env = Outer(Inner(gym.make("CartPole-v1")))
print(env.reset(seed=1), env.step(0))
--- they hand on a seed that nobody gives
class Outer(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)
print(Outer(gym.make("CartPole-v1")).reset())  # finding: unseeded-generator
--- a wrapper samples the space of its environment
class Sticky(gym.Wrapper):
    def explore(self):
        return self.env.action_space.sample()
print(Sticky(Maze()).explore())
print(Sticky(gym.make("CartPole-v1")).explore())  # finding: unseeded-generator
"""
FIXED = """
--- an environment's own reset
    def reset(self, seed=None, options=None):
        "Start again."
        return self.np_random.random(), {}
env = Maze()
starts = [env.reset(seed=number)[0] for number in range(3)]
assert len(set(starts)) == 3
print(starts)
--- a wrapper's reset, and no caller with a seed
class Quiet(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset()
env = Quiet(gym.make("CartPole-v1"))
starts = [float(env.reset()[0][0]) for _ in range(3)]
assert len(set(starts)) == 3
print(starts)
--- a factory for a vector
def factory():
    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return make
envs = gym.vector.SyncVectorEnv([factory() for _ in range(3)])
starts = envs.reset()[0][:, 0].tolist()
assert len(set(starts)) == 3
print(starts)
--- a factory that is called twice
def make():
    return gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 9)
starts = [float(make().reset()[0][0]), float(make().reset()[0][0])]
assert len(set(starts)) == 2
print(starts)
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_findings(tmp_path, program):
    assert_findings(tmp_path, MAZE + program)


@pytest.mark.parametrize("program", **cases(FIXED))
def test_a_fixed_program_repeats_and_its_episodes_differ(tmp_path, program):
    pytest.importorskip("gymnasium")
    write(tmp_path, MAZE + program)
    assert output(tmp_path) != output(tmp_path)
    fix(tmp_path)
    assert output(tmp_path) == output(tmp_path)


def test_one_seed_for_every_episode_is_not_handed_on_unasked(tmp_path):
    reset = "    def reset(self, seed=None):\n        return self.np_random.random()\n"
    write(tmp_path, f"{MAZE}{reset}env = Maze()\nfor _ in range(3):\n    print(env.reset(seed=7))\n")
    assert fix(tmp_path) == []
    assert "episodes would become alike" in d9mlint(tmp_path).out
