"""Every loss, curriculum and backend, by the name that selects it. To add one, write its file and give it a line here.

They are named as text and imported when they are used, since shell completion reads this and must not load torch.
"""

LOSSES = {
    "vanilla": "skyrl_verifiers.algorithms.losses:vanilla",
    "ppo": "skyrl_verifiers.algorithms.losses:ppo",
    "tis": "skyrl_verifiers.algorithms.losses:tis",
    "topr": "skyrl_verifiers.algorithms.losses:topr",
    "cispo": "skyrl_verifiers.algorithms.losses:cispo",
    "kimi15": "skyrl_verifiers.algorithms.losses:kimi15",
}
CURRICULA = {
    "sfl": "skyrl_verifiers.algorithms.curricula.sfl:LearnabilityCurriculum",
    "plr": "skyrl_verifiers.algorithms.curricula.plr:ReplayCurriculum",
    "robust_plr": "skyrl_verifiers.algorithms.curricula.plr:ReplayCurriculum",
    "accel": "skyrl_verifiers.algorithms.curricula.plr:ReplayCurriculum",
}
BACKENDS = {
    "local": "skyrl_verifiers.backends.local.backend:LocalBackend",
    "gpu": "skyrl_verifiers.backends.ray.backend:RayBackend",
}
REGISTERED = {"algo": LOSSES, "curriculum": CURRICULA, "backend": BACKENDS}

# Rollouts load it only when `judge.model` is set without a server.
LOCAL_JUDGE = "skyrl_verifiers.backends.local.judge:LocalJudge"
