"""Keys of SkyRL's earlier releases, as its Verifiers scripts spelt them."""

from skyrl_verifiers.config.key_list import listed_keys

ENGINE = "generator.inference_engine"
ENGINE_ARGUMENTS = f"{ENGINE}.engine_init_kwargs"


def _names_in(section: str) -> set[str]:
    return {key.removeprefix(f"{section}.").partition(".")[0] for key in listed_keys() if key.startswith(f"{section}.")}


_MOVED = _names_in(ENGINE) - _names_in("generator")

RENAMED = {
    **{f"generator.{name}": f"{ENGINE}.{name}" for name in _MOVED},
    **{
        f"generator.inference_engine_{kind}_parallel_size": f"{ENGINE}.{kind}_parallel_size"
        for kind in ("tensor", "pipeline", "expert", "data")
    },
    "generator.num_inference_engines": f"{ENGINE}.num_engines",
    "trainer.use_sample_packing": "trainer.remove_microbatch_padding",
}

DROPPED = {
    f"{section}.{name}": reason
    for section in ("generator", ENGINE)
    for name, reason in {
        "enable_http_endpoint": "environments always get an endpoint",
        "http_endpoint_host": "the endpoint chooses its own address",
        "http_endpoint_port": "the endpoint chooses its own address",
        "async_engine": "engines are always asynchronous",
        "override_existing_update_group": "SkyRL manages that group itself",
    }.items()
}


def note_about(key: str) -> str | None:
    if key in RENAMED:
        return f"{key} is now {RENAMED[key]}, and is read as that."
    return f"{key} is left out, as {DROPPED[key]}." if key in DROPPED else None
