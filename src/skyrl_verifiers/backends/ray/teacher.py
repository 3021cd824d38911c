"""Have SkyRL start the teacher's vLLM servers, on GPUs of their own."""

import copy
from contextlib import ExitStack

from skyrl.train.opd import SkyRLTeacherClient, launch_teacher

from skyrl_verifiers.backends.ray import server_patches
from skyrl_verifiers.config.architecture import trusts_remote_code
from skyrl_verifiers.config.schema import RunConfig
from skyrl_verifiers.trainer.context import StartedTeacher
from skyrl_verifiers.trainer.teacher_server import longest_row


def launched_teacher(cfg: RunConfig, stack: ExitStack) -> StartedTeacher:
    """Its router stops with `stack`, and its servers with the Ray job."""
    cfg = copy.deepcopy(cfg)
    teacher, engine = cfg.trainer.teacher, cfg.trainer.teacher.inference_engine
    engine.router_init_kwargs = server_patches.router_arguments(engine.router_init_kwargs)
    # SkyRL would have vLLM run any code that the model brings.
    engine.engine_init_kwargs = {"trust_remote_code": trusts_remote_code(cfg)} | engine.engine_init_kwargs
    client, servers = launch_teacher(cfg)
    stack.callback(servers.router.shutdown)
    longest = longest_row(servers.proxy_url, client.model_name, teacher.request_timeout_s)
    return SkyRLTeacherClient(client, server_setup=servers, max_concurrency=teacher.max_concurrency), longest
