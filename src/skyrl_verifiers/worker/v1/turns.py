"""Whether a v1 environment shows the model nothing but a task's prompt."""

import verifiers.v1 as vf


def is_single_turn(config: vf.EnvConfig, taskset: vf.Taskset) -> bool:
    """True for a plain taskset: no game, no tools, no harness or container, and nothing set up for a task."""
    if vf.environment_class(config.taskset.id, config.id) is not vf.SingleAgentEnv:
        return False
    task, agent = taskset.task_type(), config.agent
    own_agent = agent.harness is not None or "runtime" in agent.model_fields_set
    has_tools = taskset.toolsets(taskset.config) or task.toolsets(taskset.config.task)
    has_place = task.NEEDS_CONTAINER or task.setup is not vf.Task.setup
    return not (own_agent or has_tools or has_place or vf.default_agent_harness(config.taskset.id).id != "bash")
