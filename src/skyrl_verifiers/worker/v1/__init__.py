"""The worker's side of the Verifiers v1 API: tasksets, harnesses, episodes and traces."""

import re
from importlib.metadata import version

RELEASE = tuple(map(int, re.findall(r"\d+", version("verifiers"))[:3]))
# Before this, there are no agents and no `Env`. One harness plays a task, and its rollouts are scored as a group.
HAS_AGENTS = RELEASE >= (0, 3)
