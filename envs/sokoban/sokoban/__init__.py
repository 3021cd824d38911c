from sokoban.taskset import SokobanEnv, SokobanTaskset

__all__ = ["SokobanEnv", "SokobanTaskset"]
