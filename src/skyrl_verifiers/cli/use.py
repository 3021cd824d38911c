"""`skyvf export` and `chat`."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from skyrl_verifiers.cli.figures import excerpt
from skyrl_verifiers.cli.settings import loading_skyrl, silenced
from skyrl_verifiers.cli.terminal import Terminal
from skyrl_verifiers.errors import UserError, require_positive
from skyrl_verifiers.files import absolute
from skyrl_verifiers.runs.folder import RunFolder


def export(args: Namespace, terminal: Terminal) -> None:
    run = RunFolder(absolute(args.run_dir))
    run.read_start()  # A wrong folder need not wait for SkyRL.
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.use.export import export_model
    with silenced(terminal):
        exported = export_model(run, absolute(args.output), args.checkpoint or "last", args.adapter, terminal)
    kind = f"an adapter for {exported.base}" if exported.base else "a whole model"
    terminal.result(f"Exported step {exported.step:,} as {kind}: {exported.folder}")


def chat(args: Namespace, terminal: Terminal) -> None:
    require_positive("--", **{"max-tokens": args.max_tokens})
    if args.temperature is not None and not 0 <= args.temperature < math.inf:
        raise UserError(f"--temperature is {args.temperature}. Give 0 or more.")
    message = args.message
    if message is None and not sys.stdin.isatty():
        message = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").rstrip("\r\n")
    if message is not None and not message.strip():
        raise UserError("The message is empty. Give it as an argument or on standard input.")
    notes: list[str] = []
    with loading_skyrl(terminal):
        from skyrl_verifiers.commands.use.chat import Dialogue, chat_model

        model = chat_model(args.run_dir, args.checkpoint, notes)
    for note in notes:
        terminal.warn(note)
    given = {"system_prompt": args.system, "temperature": args.temperature}
    prompting = replace(model.prompting, **{name: value for name, value in given.items() if value is not None})
    with silenced(terminal), terminal.progress("Loading the model"):
        dialogue = Dialogue(replace(model, prompting=prompting), args.max_tokens)
    if prompting.system_prompt and args.system is None:
        terminal.note(f"System prompt, as in training: {excerpt(prompting.system_prompt)}")
    for text in _typed(terminal) if message is None else [message]:
        with silenced(terminal):
            reply, cut_off = dialogue.say(text)
        if thought := reply.get("reasoning_content"):
            terminal.note(f"Thought: {thought}")
        terminal.result(reply["content"])
        if cut_off:
            terminal.warn("The reply was cut off, by --max-tokens or by the model's context window.")


def _typed(terminal: Terminal) -> Iterator[str]:
    terminal.note("Each line is a message. Ctrl-D ends the chat.")
    while True:
        terminal.err.print("> ", end="", style="bold")
        if not (line := sys.stdin.readline()):
            terminal.note("")
            return
        if line.strip():
            yield line.rstrip("\n")
