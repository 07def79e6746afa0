from tests.integrations.notebook import findings, needs, notebook, workers

pytestmark = needs("gymnasium")

CELLS = [
    """
    import dataclasses
    import gymnasium as gym
    import numpy as np

    STRIDE = 2

    @dataclasses.dataclass
    class Note:
        position: int

    class Walk(gym.Env):
        observation_space = gym.spaces.Box(0, 100, (1,), np.int64)
        action_space = gym.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.position = int(self.np_random.integers(10))
            return np.array([self.position]), {}

        def step(self, action):
            self.position += STRIDE * int(action)
            return np.array([self.position]), 1.0, False, False, {"note": Note(self.position)}

    gym.register("Walk-v0", entry_point=Walk)
    gym.register("Walk-v1", entry_point="__main__:Walk", max_episode_steps=1)

    def rollout(vector, make):
        envs = vector([make, make])
        envs.reset(seed=0)
        positions, _, _, truncated, info = envs.step(np.array([1, 0]))
        envs.close()
        return positions.tolist(), truncated.tolist(), list(info["note"])

    def matches(make):
        return rollout(gym.vector.AsyncVectorEnv, make) == rollout(gym.vector.SyncVectorEnv, make)
    """
]


def test_async_vector_env_matches_sync():
    with notebook(*CELLS) as kernel:
        for make in "Walk", "lambda: gym.make('Walk-v0')", "lambda: gym.make('Walk-v1')":
            assert kernel.value(f"matches({make})"), make
        assert len(workers(kernel, "process")) == 6
        kernel.run("envs = gym.make_vec('Walk-v0', 2, 'async')\nenvs.reset()")
        assert kernel.value("type(envs.step([1, 1])[4]['note'][0]) is Note")
        kernel.run("envs.close()")
        assert findings(kernel) == []
