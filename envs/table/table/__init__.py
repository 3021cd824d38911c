from table.taskset import TableTaskset

__all__ = ["TableTaskset"]
