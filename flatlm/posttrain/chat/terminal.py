"""Implements `generate.py --chat`: a conversation with a model, at a terminal or through a pipe."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from config import DataConfig
from flatlm.common.console import say, warn
from flatlm.common.errors import UserError
from flatlm.common.textfiles import open_text
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat import loss_mask
from flatlm.posttrain.chat.messages import Messages, Tools, as_list, with_tools
from flatlm.posttrain.chat.parse_reply import parse_reply


def read_tools(path: str) -> Tools:
    with open_text(Path(path)) as file:
        return as_list(file.read(), f"tools in {path}")


def typed_lines() -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdin.isatty() else "")


def converse(sampler: Sampler, args: argparse.Namespace, write_out: Callable[..., str]) -> None:
    """Reply to each line. Typed lines form one chat. Any other line starts a new chat, unless it starts with /tool."""
    if not sampler.tokenizer.chats:
        warn(f"{args.model} was not trained on chats. For sensible replies, fine-tune it with configs/sft.yaml")
    loss_mask.set_template(sampler.tokenizer, DataConfig())
    opening = [{"role": "system", "content": args.system}] if args.system else []
    tools = read_tools(args.tools) if args.tools else None

    def encode(messages: Messages) -> list[int]:
        turn = loss_mask.write_prompt(sampler.tokenizer, with_tools(messages, tools))
        if turn.missing:
            raise UserError(f"this model's chat template does not write {turn.missing[0]}. Leave that out of the chat")
        return sampler.tokenizer.encode(turn.prompt)

    is_typed = not args.prompt and sys.stdin.isatty()
    if is_typed:
        say("Type a message, or /tool and a call's result. Ctrl-D ends the chat.")
    messages = list(opening)
    for line in filter(str.strip, args.prompt or typed_lines()):
        is_result = line.startswith("/tool ")
        message = {"role": "tool" if is_result else "user", "content": line.removeprefix("/tool ")}
        messages = [*(messages if is_typed or is_result else opening), message]
        if not is_result and len(messages) > len(opening) + 1 and len(encode(messages)) >= sampler.config.context:
            say(f"This chat has filled the model's {sampler.config.context:,} tokens, so a new one starts here.")
            messages = [*opening, message]
        prompt = encode(messages)
        sampler.refuse_long(prompt, "the chat")
        reply = write_out(sampler, prompt, args.max_tokens, (args.seed, len(messages)), is_reply=True)
        messages.append(parse_reply(sampler.tokenizer, reply, tools or [])[0])
