from frozen_lake.taskset import FrozenLakeEnv, FrozenLakeTaskset

__all__ = ["FrozenLakeEnv", "FrozenLakeTaskset"]
