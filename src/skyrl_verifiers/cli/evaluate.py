"""`skyvf eval`."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from skyrl_verifiers.cli.figures import print_failures, print_json, print_lengths, print_rewards
from skyrl_verifiers.cli.settings import loading_skyrl, require_environments, show_only, silenced, split_words
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.config.settings import stacked_settings
from skyrl_verifiers.errors import RunError, UserError, WrongSetting, count, require_positive
from skyrl_verifiers.files import absolute
from skyrl_verifiers.rollout.server_client import address_of

if TYPE_CHECKING:
    from skyrl_verifiers.commands.results import EvalResult

# With more of the episodes cut off, the score says as much about the limit as about the model.
OFTEN = 0.25


def evaluate(args: Namespace, terminal: Terminal) -> None:
    (env_id, overrides), model = split_words(args.words), args.model
    require_positive("--", tasks=args.tasks, samples=args.samples)
    if model is not None and not model.strip():
        raise UserError("--model is empty. Give a model's name or folder, a run folder or an adapter.")
    if args.api_key_var is not None and args.base_url is None:
        raise UserError("--api-key-var is for the server at --base-url. Give that too, or leave it out.")
    address = None if args.base_url is None else address_of(args.base_url, args.api_key_var)
    if env_id and not (model or address) and (absolute(env_id) / "run.json").is_file():
        env_id, model = None, env_id
    # A value may refer to a run's own settings, which lie under these. So a wrong one is named later.
    with stacked_settings(env_id, args.config_name, args.config, [], overrides) as named, suppress(WrongSetting):
        require_environments(named.checked())
    notes: list[str] = []
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.evaluate.evaluate import FORMAT_VERSION, Evaluation
        from skyrl_verifiers.commands.evaluate.request import Words, local_request, served_request
        from skyrl_verifiers.config.resolve import resolve

        words = Words(env_id, args.config_name, args.config, overrides, model, args.samples, args.checkpoint)
        request = (served_request if address else local_request)(words, notes)
        cfg = resolve(request.settings)
    if not address:
        show_only(cfg.system.CUDA_VISIBLE_DEVICES, args.again)
        if cfg.backend == "gpu":
            notes.append("This plays on the local engine. For vLLM's speed, serve the model and give --base-url.")
    for note in dict.fromkeys(notes):
        terminal.note(note)
    evaluation = Evaluation(request, args.tasks, terminal)
    with silenced(terminal):
        result = (
            evaluation.of_server(address, model, args.output_dir) if address else evaluation.of_weights(args.output_dir)
        )
    terminal.outcome["result"] = asdict(result)
    if args.json:
        print_json(FORMAT_VERSION, result.record())
    else:
        _print(result, terminal)
    scores = result.scores
    if (scores.truncated or 0) > OFTEN:
        terminal.warn(
            f"{scores.truncated:.0%} of the episodes were cut off. generator.eval_sampling_params.max_generate_length "
            f"is {result.sampling['max_generate_length']}, and generator.max_input_length "
            f"{cfg.generator.max_input_length}."
        )
    if scores.failed == scores.episodes or scores.failed > cfg.rollout.max_failed_share * scores.episodes:
        raise RunError(
            f"{scores.failed} of {scores.episodes} episodes failed, so the result cannot be relied on "
            f"(rollout.max_failed_share). {scores.failures[0].cause}"
        )
    if scores.failed:
        terminal.warn(f"{scores.failed} of {scores.episodes} episodes failed, and are left out of the scores.")


def _print(result: "EvalResult", terminal: Terminal) -> None:
    model, sampling = result.model, result.sampling
    where = f" at {model['base_url']}" if model["base_url"] else f" on {model['base']}" if model["base"] else ""
    terminal.result(f"\nModel: {model['name']}{where}")
    parts = result.environments | ({"all": result.scores} if len(result.environments) > 1 else {})
    for name, scores in parts.items():
        how = f"at temperature {sampling['temperature']:g}" if sampling["temperature"] else "greedy"
        played = f"{count(scores.tasks, 'validation task')} x {count(sampling['samples'], 'sample')}"
        terminal.result(f"\n{name}: {played}, {how}, with 95% intervals", "bold")
        print_rewards(scores, terminal)
        print_lengths(scores, terminal)
        print_failures(scores, terminal)
    terminal.result(f"\nSaved in {result.output_dir}")
