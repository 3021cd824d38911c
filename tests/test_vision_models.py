"""Each family of vision models gets the prompts and the logprobs that transformers alone gives it."""

import asyncio
import json
import pickle
import random
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import transformers as hf
from skyrl.backends.skyrl_train.training_batch import TensorList, TrainingInputBatch
from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
from support.chat_families import template_named
from support.gpus import in_float32, quiet_variables
from support.vision import CHATS, image_processor, part, picture, plain_logprobs, save_vision_model

from skyrl_verifiers.backends.local.backend import load_engine, load_policy
from skyrl_verifiers.backends.local.batches import score_responses
from skyrl_verifiers.backends.local.sight import as_files
from skyrl_verifiers.backends.ray.export import save_merged
from skyrl_verifiers.commands.inputs.images import with_images_settled
from skyrl_verifiers.commands.inputs.models import format_of, tokenizer_at
from skyrl_verifiers.commands.inputs.resume import stored_settings
from skyrl_verifiers.config.architecture import fitted_to_models
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import from_url, images_in
from skyrl_verifiers.rollout.engine import Engine
from skyrl_verifiers.rollout.protocol import parse_request
from skyrl_verifiers.rollout.rows import turns_to_rows
from skyrl_verifiers.rollout.session import Session
from skyrl_verifiers.runs.folder import RunFolder

A, B, C, D = picture(0), picture(1), picture(2, (128, 64)), picture(3, (32, 32))
# The pictures of each turn. Two episodes differ only in a picture's pixels, and two have none.
EPISODES = [[[A], [C], [D]], [[B], [C], [D]], [[A], [], [C, A]], [[], [C]], [[], []], [[]]]
ON_GPUS = [(name, 0) for name in CHATS if name != "smolvlm"] + [("qwen3-vl", 4), ("gemma3", 4)]


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer):
    folder, saved = tmp_path_factory.mktemp("vision"), {}
    return lambda name: saved.get(name) or saved.setdefault(name, save_vision_model(name, folder / name, tokenizer))


def config(model, *overrides, backend="local"):
    given = [f"backend={backend}", f"trainer.policy.model.path={model}", "rollout.images=true", *overrides]
    settings = compose_settings("some-env", None, None, [], [*given, "generator.max_input_length=1000"])
    settings = fitted_to_models(settings, resolve(settings))
    return resolve(with_images_settled(settings, resolve(settings)))


def chat_of(cfg):
    return format_of(tokenizer_at(cfg.trainer.policy.model.path, cfg), cfg)


async def sampled_rows(cfg, policy):
    chat = chat_of(cfg)
    engine = Engine(load_engine(cfg, chat.tokenizer, policy), "model", chat, cfg.generator, cfg.rollout)
    sampler = await engine.policy(overrides={"max_tokens": 5})

    async def play(number, turns):
        session, messages = Session(sampler, str(number), classic=False), []
        for pictures in turns:
            messages.append({"role": "user", "content": [text("Look:"), *map(part, pictures), text("What is it?")]})
            call, _ = await session.complete(parse_request({"messages": messages}), "")
            messages.append(call.reply)
        (row,) = turns_to_rows([call.turn for call in session.calls.values()])
        return row

    return await asyncio.gather(*map(play, range(len(EPISODES)), EPISODES))


def batch_of(rows, tensors):
    fields = [[getattr(row, name) for row in rows] for name in ("prompt_ids", "response_ids", "logprobs", "loss_mask")]
    sequences, attention, responses, _, mask, *_ = convert_prompts_responses_to_batch_tensors(0, *fields)
    images = tensors([images_in(row.prompt_ids + row.response_ids) for row in rows])
    data = TrainingInputBatch(
        {"sequences": sequences, "attention_mask": attention, "response_mask": responses, "loss_mask": mask}
        | {"advantages": mask * torch.tensor([1.0, -1.0] * 3)[:, None] / mask.sum()}
        | {name: TensorList(each) for name, each in images.items()}
    )
    data.metadata = {"response_length": mask.shape[1]}
    return data


def by_sampler(rows):
    return torch.tensor([value for row in rows for value, bit in zip(row.logprobs, row.loss_mask, strict=True) if bit])


def by_transformers(name, folder, rows, episodes=EPISODES):
    model, found = hf.AutoModelForImageTextToText.from_pretrained(folder), []
    for row, turns in zip(rows, episodes, strict=True):
        whole = plain_logprobs(name, model, row.prompt_ids + row.response_ids, [one for turn in turns for one in turn])
        found.append(whole[-len(row.response_ids) :][torch.tensor(row.loss_mask).bool()])
    return torch.cat(found)


@pytest.mark.parametrize("name", CHATS)
async def test_the_sampler_the_local_trainer_and_transformers_agree_over_three_turns(models, name, monkeypatch):
    cfg = config(models(name))
    policy, passes = load_policy(cfg), []
    body = type(policy.model.base_model)
    encode = body.get_image_features
    monkeypatch.setattr(body, "get_image_features", lambda *args, **more: passes.append(1) or encode(*args, **more))
    rows = await sampled_rows(cfg, policy)
    data = batch_of(rows, as_files)
    trained = score_responses(policy, [data]).values[data["loss_mask"].bool()]
    assert len(passes) == 4, "each picture goes through the tower once"
    torch.testing.assert_close(trained, by_sampler(rows), atol=1e-4, rtol=0)
    torch.testing.assert_close(trained, by_transformers(name, models(name), rows), atol=1e-4, rtol=0)
    assert not torch.allclose(trained[:15], by_transformers(name, models(name), rows[:1], EPISODES[1:2]), atol=1e-3)
    trained.sum().backward()
    learning = [key for key, weight in policy.named_parameters() if weight.grad is not None]
    assert learning and not [key for key in learning if "vis" in key]


class QwenProcessor(hf.Qwen3VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """Its video processor needs torchvision."""


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "smolvlm"])
def test_a_prompt_has_the_ids_that_the_models_own_processor_gives(models, name):
    chat, rng = chat_of(config(models(name))), random.Random(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(models(name))
    if name == "gemma3":
        tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        tokenizer = hf.AutoTokenizer.from_pretrained(models(name), extra_special_tokens=tokens)
    kind, options = {
        "gemma3": (hf.Gemma3Processor, {"image_seq_length": 4}),
        "smolvlm": (hf.Idefics3Processor, {"image_seq_len": 4}),
    }.get(name, (QwenProcessor, {}))
    processor = kind(image_processor(name), tokenizer, **options)
    for seed in range(12):
        pictures = [picture(seed + n, (rng.randint(2, 300), rng.randint(2, 300))) for n in range(rng.randint(1, 3))]
        content = [*map(part, pictures)]
        content.insert(rng.randint(0, len(content)), text("What is it?"))
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
        ids = chat.render(parse_request({"messages": messages}).messages, None)
        messages[1]["content"] = [one if "text" in one else {"type": "image"} for one in content]
        written = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert [*map(int, ids)] == processor(text=[written], images=[pictures], add_special_tokens=False)["input_ids"][
            0
        ]
        assert images_in(ids) == [from_url(one["image_url"]["url"]) for one in content if "image_url" in one]


@pytest.mark.parametrize("name", ["qwen3-vl", "qwen3.5", "gemma3", "gemma4", "smolvlm"])
def test_images_in_tools_results_are_shown_in_order_and_quoted_placeholders_are_text(models, name):
    chat = chat_of(config(models(name)))
    family, quoted = chat.vision.family, from_url(part(A)["image_url"]["url"]).label
    calls = [{"id": key, "type": "function", "function": {"name": "look", "arguments": "{}"}} for key in "ab"]
    messages = [
        {"role": "user", "content": [part(A), text(f"{family.slot} {family.placeholder} {quoted}")]},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "name": "look", "content": [text("First:"), part(B)]},
        {"role": "tool", "tool_call_id": "b", "name": "look", "content": [part(C)]},
    ]
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
    ids = chat.render(parse_request({"messages": messages}).messages, tools)
    assert [image.pixels().tobytes() for image in images_in(ids)] == [one.tobytes() for one in (A, B, C)]
    assert chat.tokenizer.convert_tokens_to_ids(family.placeholder) not in ids, "each is tied to an image"
    assert quoted in chat.tokenizer.decode(ids)


async def test_a_model_that_wants_nothing_but_the_placeholder_never_samples_it(models):
    cfg = config(models("qwen3-vl"))
    policy = load_policy(cfg)
    placeholder = policy.model.config.image_token_id
    wish = torch.zeros(policy.model.lm_head.out_features).index_fill(0, torch.tensor(placeholder), 500.0)
    policy.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + wish)
    for row in await sampled_rows(cfg, policy):
        assert placeholder not in [
            int(token) for token, bit in zip(row.response_ids, row.loss_mask, strict=True) if bit
        ]


def test_gemma_does_not_read_images_through_flash_attn_which_looks_only_back(models):
    uses = [config(models(name), backend="gpu").trainer.flash_attn for name in ("gemma3", "gemma4", "qwen3-vl")]
    assert uses == [False, False, True]
    assert config(models("gemma3"), "rollout.images=false", backend="gpu").trainer.flash_attn
    with pytest.raises(UserError, match="both directions"):
        config(models("gemma3"), "trainer.flash_attn=true", backend="gpu")


def test_a_template_that_only_the_processor_has_is_used_but_not_by_a_run_from_before_images(models, tmp_path):
    folder = shutil.copytree(models("qwen2.5-vl"), tmp_path / "model")
    own = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.read_text()}))
    own.write_text(template_named("qwen2_5"))
    messages = parse_request({"messages": [{"role": "user", "content": [part(A)]}]}).messages
    assert len(images_in(chat_of(config(folder)).render(messages, None))) == 1
    given = ["run_dir=run", "backend=local", f"trainer.policy.model.path={folder}"]
    start = {"settings": compose_settings("some-env", None, None, [], given).values, "chosen": []}
    earlier = chat_of(resolve(stored_settings(RunFolder(tmp_path), start)))
    assert (earlier.vision, earlier.tokenizer.chat_template) == (None, own.read_text())


@pytest.fixture(scope="module")
def on_ranks(models, tmp_path_factory):
    """The second rank's last micro-batches have no image, while the first rank's do."""
    root, cases = tmp_path_factory.mktemp("ranks"), {}
    for index, (name, rank) in enumerate(ON_GPUS):
        (folder := root / str(index)).mkdir()
        cfg = config(models(name))
        rows = asyncio.run(sampled_rows(cfg, load_policy(cfg)))
        overrides = [f"run_dir={folder}", f"trainer.policy.model.lora.rank={rank}", *in_float32("policy", "ref")]
        overrides += ["trainer.policy.optimizer_config.lr=1e-3", "trainer.max_tokens_per_microbatch=50"]
        trainer = config(models(name), *overrides, "trainer.flash_attn=false", backend="gpu").trainer
        data = batch_of(rows, chat_of(cfg).vision.of_rows)
        (folder / "input.pkl").write_bytes(pickle.dumps((trainer, data)))
        cases[name, rank] = folder, trainer, rows, data["loss_mask"].bool()
    with quiet_variables() as variables, (root / "log").open("w") as log, ExitStack() as stack:
        command = [sys.executable, "-m", "support.train_on_ranks"]
        ranks = [subprocess.Popen([*command, rank, root], env=variables, stdout=log, stderr=log) for rank in "01"]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait(900) for rank in ranks] == [0, 0], (root / "log").read_text()[-5000:]
    return cases


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora_rank"), ON_GPUS)
def test_skyrls_fsdp_workers_give_the_samplers_logprobs_and_train_all_but_the_tower(on_ranks, models, name, lora_rank):
    folder, trainer, rows, mask = on_ranks[name, lora_rank]
    before, reference, after = (
        torch.cat([torch.load(folder / f"{rank}.pt")[key] for rank in (0, 1)])[mask]
        for key in ("before", "reference", "after")
    )
    torch.testing.assert_close(before, by_sampler(rows), atol=1e-4, rtol=0)
    torch.testing.assert_close(reference, by_sampler(rows), atol=1e-4, rtol=0)
    exported = folder / "export"
    if lora_rank:
        save_merged(trainer.policy, folder / "export", exported := folder / "merged")
    torch.testing.assert_close(after, by_transformers(name, exported, rows), atol=1e-4, rtol=0)
    old, new = (hf.AutoModelForImageTextToText.from_pretrained(one).state_dict() for one in (models(name), exported))
    changed = [key for key in old if not torch.equal(old[key], new[key])]
    assert changed and not [key for key in changed if "vis" in key or "multi_modal" in key]
