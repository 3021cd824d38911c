"""Keys of SkyRL's earlier releases, as its Verifiers scripts spelt them."""

from dataclasses import fields

from skyrl.train.config import GeneratorConfig, InferenceEngineConfig

ENGINE = "generator.inference_engine"
_MOVED = {field.name for field in fields(InferenceEngineConfig)} - {field.name for field in fields(GeneratorConfig)}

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
