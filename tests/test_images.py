"""Images from an environment's message to the engine, the trainer, the run folder and the next run."""

import asyncio
import base64
import copy
import io
import json
import pickle
import struct
import zlib
from contextlib import asynccontextmanager

import anthropic
import openai
import PIL.Image
import pyarrow.parquet as pq
import pytest
from skyrl.train.config import GeneratorConfig
from support.chat_server import chat_server, said
from support.engine import Say, ScriptedEngine
from support.line import line_for
from support.packages import ROOT, assert_refused, write_package
from support.rollouts import engine_policy, rig_for
from support.runs import episodes, metrics, quick
from support.vision import file_of, image_processor, part, picture, save_vision_model
from transformers import AutoTokenizer

from skyrl_verifiers import RolloutOptions
from skyrl_verifiers.commands.inputs.images import with_images_settled
from skyrl_verifiers.config.resolve import resolve
from skyrl_verifiers.config.settings import compose_settings
from skyrl_verifiers.data.tasks import TaskDataset
from skyrl_verifiers.environments.install import ensure_installed
from skyrl_verifiers.environments.store import Store
from skyrl_verifiers.errors import UserError
from skyrl_verifiers.images import BadImage, ImageToken, data_url, from_bytes, from_url, images_in, pieces
from skyrl_verifiers.reporter import Reporter
from skyrl_verifiers.rollout.chat.format import chat_format
from skyrl_verifiers.rollout.chat.vision import vision_of
from skyrl_verifiers.rollout.generator import configured_format
from skyrl_verifiers.runs.images import with_images_read
from skyrl_verifiers.types import Branch

A, B = picture(0), picture(1, (128, 64))
GAP = "policy/minibatch_rollout_logprobs_abs_diff_max"
SETTINGS = "generator.inference_engine.engine_init_kwargs.mm_processor_kwargs"


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    return save_vision_model("qwen3-vl", tmp_path_factory.mktemp("qwen"), tokenizer)


@pytest.fixture(scope="module")
def dual(tmp_path_factory, tokenizer):
    return save_vision_model("qwen3.5", tmp_path_factory.mktemp("dual"), tokenizer)


@pytest.fixture(scope="module")
def qwen(model):
    return AutoTokenizer.from_pretrained(model)


def package(folder, name, verifiers="verifiers"):
    return write_package(folder / name, name, (ROOT / f"tests/envs/{name}.py").read_text(), (verifiers, "pillow"))


def user(*content):
    return {"role": "user", "content": list(content)}


@pytest.fixture
def playing(qwen):
    @asynccontextmanager
    async def play(*script, chat=None, **options):
        scripted = ScriptedEngine(qwen, 4000)
        scripted.play({"a_0": script})
        async with scripted.client() as client:
            chat = chat or configured_format(qwen, GeneratorConfig(), RolloutOptions())
            async with line_for(await engine_policy(client, chat, {"max_tokens": 20}, **options)) as line:
                line.engine = scripted
                yield line

    return play


def png_of_size(width, height):
    """Only its header says so."""
    data = file_of(A)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("url", "phrase"),
    [
        (__file__, "neither is ever opened"),
        (f"file://{__file__}", "neither is ever opened"),
        ("http://127.0.0.1:1/a,b;base64,.png", "neither is ever opened"),
        ("data:image/png;base64,A", "not base64"),
        ("data:image/png;base64,é", "not base64"),
        ("data:image/png;base64,", "damaged"),
        (data_url(file_of(A)[:-2000], "png"), "damaged"),
        (data_url(file_of(A, "eps"), "png"), "none of PNG"),
        (data_url(png_of_size(8000, 8000), "png"), "32,000,000 pixels"),
        (data_url(png_of_size(80000, 80000), "png"), "32,000,000 pixels"),
        ("data:image/png;base64," + "A" * (28 << 20), "20 MiB"),
    ],
    ids=range(11),
)
def test_what_is_no_image_within_the_limits_is_refused(url, phrase):
    with pytest.raises(BadImage, match=phrase):
        from_url(url)


def test_an_image_as_people_save_it_is_seen_as_a_viewer_shows_it():
    (turned := PIL.Image.Exif())[0x0112] = 6
    photo = from_bytes(file_of(B, "jpeg", exif=turned))
    assert (photo.width, photo.height) == photo.pixels().size == (64, 128)
    clear = from_bytes(file_of(PIL.Image.new("RGBA", (4, 4), (0, 0, 0, 0))))
    deep = from_bytes(file_of(PIL.Image.new("I;16", (4, 4), 257 * 100)))
    assert [one.pixels().getpixel((0, 0)) for one in (clear, deep)] == [(255, 255, 255), (100, 100, 100)]
    loosely = "data:image/jpeg;base64," + base64.encodebytes(file_of(A)).decode().rstrip("=\n")
    assert from_url(loosely).pixels().tobytes() == A.tobytes()
    assert from_url(loosely).label == from_bytes(file_of(A, "bmp")).label, "or one task could be on both sides"


def test_an_image_that_was_stored_under_another_digest_stays_in_its_place(tmp_path):
    file, digest = io.BytesIO(), "ab" * 16
    PIL.Image.new("RGB", (8, 6), "red").save(file, "PNG")
    (tmp_path / f"{digest}.png").write_bytes(file.getvalue())
    stored = {"role": "user", "content": f"See[image 8x6 {digest}]Which colour?", "images": [f"{digest}.png"]}
    (message,) = with_images_read(Branch([stored], None, []), tmp_path).messages
    assert list(pieces(message)) == ["See", from_bytes(file.getvalue()), "Which colour?"]


def test_a_placeholder_keeps_its_image_and_equals_no_other():
    one, other = (ImageToken(7, from_bytes(file_of(image))) for image in (A, B))
    assert [one] != [other] and [one] != [7] and [one] != [7] and len({one, other, 7}) == 3
    assert copy.deepcopy([one]) == pickle.loads(pickle.dumps([one])) == [one]
    assert json.dumps([one]) == "[7]"


async def test_the_engine_gets_each_image_at_its_place_and_makes_its_tensors_once(playing, qwen):
    async with playing("One.", "Two.") as line:
        messages = [user(part(A))]
        messages += [await line.message(*messages), user(part(B, "webp"), part(A))]
        await line.message(*messages)
        (row,) = line.rows()
    first, second = line.engine.calls
    assert second.prompt[: len(first.prompt + first.ids)] == first.prompt + first.ids
    assert second.prompt + second.ids == list(map(int, row.prompt_ids + row.response_ids))
    features, placeholder = second.body["features"], qwen.convert_tokens_to_ids("<|image_pad|>")
    spans = [range(one["offset"], one["offset"] + one["length"]) for one in features["mm_placeholders"]["image"]]
    assert list(map(len, spans)) == [6, 8, 6]
    assert [place for span in spans for place in span] == [
        n for n, one in enumerate(second.prompt) if one == placeholder
    ]
    sent = [from_url(url) for url in features["kwargs_data"]["image"]]
    assert sent == images_in(row.prompt_ids + row.response_ids)
    assert (line.engine.rendered, second.body["sampling_params"]["bad_words"]) == (2, ["<|image_pad|>"])


async def test_a_history_whose_image_was_changed_for_one_of_its_size_is_a_fork(playing):
    async with playing("One.", "Two.") as line:
        reply = await line.message(user(part(A)))
        await line.message(user(part(picture(5))), reply, user("And now?"))
        assert [images_in(row.prompt_ids)[0].pixels() for row in line.rows()] == [A, picture(5)]


async def test_an_image_that_does_not_fit_ends_the_episode_before_it(playing):
    async with playing("One.", max_input=30) as line:
        reply = await line.message(user(part(A)))
        assert "error" in await line.ask(user(part(A)), reply, user(part(B), part(B)))
        (row,) = line.rows()
        assert (line.session.failure, list(line.session.cutoffs.values())) == (None, ["length"])
        assert len(images_in(row.prompt_ids + row.response_ids)) == row.loss_mask[-1] == 1


async def test_a_sampled_placeholder_or_a_bad_image_fails_its_episode_alone(playing, qwen):
    async with playing(Say([qwen.convert_tokens_to_ids("<|image_pad|>")])) as line:
        for content, phrase in (
            ("Hello", "sampled an image's placeholder"),
            ({"type": "image_url", "image_url": {"url": __file__}}, "neither is ever opened"),
            (part(picture(0, (1, 300))), "cannot take an image of 1x300"),
        ):
            await line.ask(user(content))
            assert phrase in line.session.failure.cause and not line.session.refusal and not line.session.calls


async def test_a_text_model_or_an_engine_with_other_settings_stops_the_run(playing, tokenizer):
    async with playing(chat=chat_format(tokenizer, None, {})) as line:
        await line.ask(user(part(A)))
        assert "reads only text" in str(line.session.refusal)
    async with playing() as line:
        line.engine.pixels_a_token *= 2
        await line.ask(user(part(A)))
        assert "makes 3 tokens of an image of which the trainer makes 6" in str(line.session.refusal)


async def test_the_three_apis_give_one_prompt_for_images_in_a_message_and_in_a_result(playing):
    url, call = part(A)["image_url"]["url"], {"name": "snap", "arguments": "{}"}
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    item = {"type": "input_image", "image_url": url, "detail": "auto"}
    async with playing() as line:
        address, key, model = line.gateway.base_url, line.gateway.secret, line.session.id
        calling = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]}
        await line.message(user(part(A)), calling, {"role": "tool", "tool_call_id": "1", "content": [part(A)]})
        async with anthropic.AsyncAnthropic(base_url=address.removesuffix("/v1"), api_key=key) as client:
            use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "snap", "input": {}}]}
            result = user({"type": "tool_result", "tool_use_id": "1", "content": [block]})
            await client.messages.create(model=model, max_tokens=9, messages=[user(block), use, result])
        async with openai.AsyncOpenAI(base_url=address, api_key=key) as client:
            output = {"type": "function_call_output", "call_id": "1", "output": [item]}
            await client.responses.create(
                model=model, input=[user(item), {"type": "function_call", "call_id": "1", **call}, output]
            )
        first, *others = (call.turn.prompt_ids for call in line.session.calls.values())
        assert others == [first, first] and len(images_in(first)) == 2


@pytest.mark.parametrize("settings", [{"max_pixels": 2048}, {"size": {"shortest_edge": 1024, "longest_edge": 2048}}])
def test_the_processors_settings_hold_and_are_saved_with_the_model(model, tmp_path, settings):
    def vision(path, given):
        cfg = GeneratorConfig()
        cfg.inference_engine.engine_init_kwargs = {"mm_processor_kwargs": given}
        return vision_of(path, cfg, RolloutOptions())

    as_skyrl_saves = {"image_processor": image_processor("qwen3-vl").to_dict()}
    (tmp_path / "processor_config.json").write_text(json.dumps(as_skyrl_saves))
    vision(model, settings).save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl"}')
    image = from_bytes(file_of(B))
    each = vision(model, {}), vision(model, settings), vision(str(tmp_path), {})
    assert [(one.num_tokens(*B.size), len(one.pixels(image)[0])) for one in each] == [(8, 32), (2, 8), (2, 8)]
    with pytest.raises(UserError, match="Did you mean 'max_pixels'"):
        vision(model, {"max_pixel": 1}).text(image)


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("trainer.teacher.model=MODEL", "would not see the images"),
        ("backend=gpu trainer.strategy=megatron", "trainer.strategy=fsdp"),
        ("generator.inference_engine.language_model_only=true", "Leave language_model_only out"),
        ("trainer.algorithm.use_kl_loss=true trainer.ref.model.path=TEXT", "trainer.ref.model.path to a model"),
        ("trainer.policy.model.path=TEXT", "reads only text"),
    ],
)
def test_what_would_not_see_the_images_is_refused(model, tiny_model, override, phrase):
    def settled(*more):
        given = override.replace("MODEL", model).replace("TEXT", tiny_model).split()
        settings = compose_settings(
            "env", None, None, ["backend=local", f"trainer.policy.model.path={model}"], [*given, *more]
        )
        return resolve(with_images_settled(settings, resolve(settings))).rollout.images

    assert not settled()
    with pytest.raises(UserError, match=phrase):
        settled("rollout.images=true")


@pytest.mark.slow
async def test_a_tools_image_reaches_skyrls_own_trainer_beside_a_row_of_text(qwen, tmp_path):
    environment = await asyncio.to_thread(ensure_installed, Store(), str(package(tmp_path, "v1_pictures")), Reporter())
    async with rig_for(qwen, environment, GeneratorConfig(max_input_length=380)) as rig:
        script = {"a_0": ['<tool_call>\n{"name": "camera_snap", "arguments": {}}\n</tool_call>', "Red."]}
        output = await rig.generate({"a_0": {}, "b_0": {}}, script, args={"camera": True})
    assert [tensor.tolist() for tensor in output["image_grid_thw"]] == [[[1, 2, 4]], []]
    assert [len(tensor) for tensor in output["pixel_values"]] == [8, 0]
    assert "<tool_response>\n<|vision_start|><|image_pad|><|image_pad|><|vision_end|>" in rig.text(output)


@pytest.mark.slow
def test_a_run_mixes_text_and_images_stores_each_once_and_teaches_the_next(skyvf, home, dual, tiny_model):
    source, run = package(home, "v1_pictures"), home / "run"
    assert_refused(skyvf("train", source, *quick(tiny_model)), "reads only text", "Qwen-VL")
    more = "trainer.algorithm.use_kl_loss=true", "trainer.policy.model.lora.rank=4", f"{SETTINGS}.min_pixels=8192"
    more += ("generator.chat_template_kwargs.enable_thinking=false",)
    trained = skyvf("train", source, "run_dir=run", *quick(dual), *more)
    assert trained.returncode == 0, trained.stderr
    resumed = skyvf("train", "--resume", run, "trainer.max_training_steps=3")
    assert resumed.returncode == 0, resumed.stderr
    assert [row[GAP] < 1e-4 and row["policy/grad_norm"] > 0 for row in metrics(run) if row["step"]] == [True] * 3
    rows = episodes(run) + episodes(run, "eval")
    assert {row["num_turns"] for row in rows if row["step"] == 1} == {1, 3}
    named = {name for row in rows for message in json.loads(row["messages"]) for name in message.get("images", ())}
    assert named == {file.name for file in (run / "images").iterdir()} and len(named) <= 8
    assert "base64" not in str(rows)
    (file,) = (home / "data").rglob("train.parquet")
    assert {str(row).count("base64") for row in pq.read_table(file).to_pylist()} == {0, 1}
    assert TaskDataset.read([str(file)]).has_images()

    assert skyvf("export", run, "--output", "out").returncode == 0
    assert json.loads((home / "out/preprocessor_config.json").read_text())["size"]["shortest_edge"] == 8192
    again = skyvf("eval", source, "--model", home / "out", "--output-dir", "again", *quick(dual)[-1:])
    assert again.returncode == 0, again.stderr
    last = {row["task_id"]: row["messages"] for row in episodes(run, "eval") if row["step"] == 3}
    assert {row["task_id"]: row["messages"] for row in episodes(home / "again", "eval")} == last
    checked = skyvf("check", source, "--tasks", 4, *quick(dual))
    assert "Traceback" not in checked.stderr and "Reward" in checked.stdout, checked.stderr

    with chat_server(lambda request: said("Red.")) as (url, seen):
        teacher = f"warm_start.teacher.base_url={url}", "warm_start.steps=2", "warm_start.min_reward=0"
        taught = skyvf("train", source, "run_dir=next", *quick(dual), *teacher)
    assert taught.returncode == 0, taught.stderr
    longest = max((request["messages"] for _, request in seen), key=len)
    shown = [from_url(one["content"][1]["image_url"]["url"]).pixels().getpixel((0, 0))[0] for one in longest[2::2]]
    assert shown == [100, 200]
    assert f"warm_start.data={home / 'next/teacher'}." in taught.stderr
    assert max(row.get(GAP, 0) for row in metrics(home / "next")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.14", "0.3.1"])
def test_a_classic_environment_trains_with_a_column_of_images_and_a_critic(skyvf, home, model, release):
    source = package(home, "classic_pictures", f"verifiers=={release}")
    result = skyvf("train", source, "run_dir=run", *quick(model), "trainer.algorithm.advantage_estimator=gae")
    assert result.returncode == 0, result.stderr
    assert [row[GAP] < 1e-4 for row in metrics(home / "run") if row["step"]] == [True] * 2
    for row in episodes(home / "run"):
        (name,) = json.loads(row["messages"])[2]["images"]
        assert PIL.Image.open(home / "run/images" / name).getpixel((0, 0)) == (0, 0, 255)
