"""Continue a prompt, or chat, with a run, a checkpoint, a Transformers folder or a hub model.

python generate.py runs/tiny --prompt "The "
python generate.py HuggingFaceTB/SmolLM2-135M-Instruct --chat
"""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from config_io import add_trust_flag
from flatlm.common.console import UserError, command, say, warn

if TYPE_CHECKING:  # torch is imported after the flags are read, so that --help is quick
    from flatlm.models.sampling import Sampler


def write_out(sampler: "Sampler", prompt: list[int], max_tokens: int, seed: Any) -> str:
    """Print the continuation as it comes, holding back a character until all its bytes are there."""
    ids, shown = prompt[-4:], ""  # how a token is spelled can depend on those before it
    skipped = len(sampler.text(ids).rstrip("\ufffd"))
    for step in sampler.stream([prompt], max_tokens, [seed]):
        ids.append(step[0][0])
        text = sampler.text(ids)[skipped:].rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()
    return shown


def typed_lines() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def converse(sampler: "Sampler", args: argparse.Namespace) -> None:
    from config import DataConfig
    from flatlm.text import chat

    if not sampler.tokenizer.chats:
        warn(f"{args.model} was never taught to chat, so expect it to ramble. configs/sft.yaml teaches that")
    chat.set_template(sampler.tokenizer, DataConfig())
    messages = [{"role": "system", "content": args.system}] if args.system else []
    if not args.prompt and sys.stdin.isatty():
        say("Type a message. Ctrl-D ends the chat.")
    for line in filter(str.strip, args.prompt or typed_lines()):
        messages.append({"role": "user", "content": line})
        prompt = chat.encode_prompt(sampler.tokenizer, messages)
        reply = write_out(sampler, prompt, args.max_tokens, (args.seed, len(messages)))
        messages.append({"role": "assistant", "content": reply})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--prompt", metavar="TEXT", action="append", help="repeat it to continue several in one batch")
    parser.add_argument("--max-tokens", metavar="N", type=int, default=200)
    parser.add_argument("--temperature", metavar="T", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top-k", metavar="K", type=int, default=0, help="0 is off")
    parser.add_argument("--top-p", metavar="P", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chat", action="store_true", help="answer each --prompt, or else each line typed")
    parser.add_argument("--system", metavar="TEXT", help="the chat's system message")
    parser.add_argument("--no-cache", action="store_true", help="recompute keys and values at every step")
    parser.add_argument("--device", default="auto")
    add_trust_flag(parser)
    args = parser.parse_args()
    if not (args.temperature >= 0 and min(args.top_k, args.max_tokens, args.seed) >= 0 and 0 < args.top_p <= 1):
        raise UserError("--temperature, --top-k, --max-tokens and --seed must be at least 0, and --top-p in (0, 1]")
    if args.system and not args.chat:
        raise UserError("--system needs --chat")

    from flatlm.common.hardware import choose_device
    from flatlm.models.sampling import Sampler
    from flatlm.text.chat import encode_prompt
    from pretrained import open_model

    device = choose_device(args.device)
    pretrained = open_model(args.model, trust_code=args.trust_code)
    settings = (args.temperature, args.top_k, args.top_p, not args.no_cache)
    sampler = Sampler(pretrained.load(device), pretrained.config, pretrained.tokenizer, device, *settings)
    if args.chat:
        converse(sampler, args)
        return
    texts = args.prompt or [""]
    prompts = [encode_prompt(sampler.tokenizer, text) for text in texts]
    if max(map(len, prompts)) > sampler.config.context:
        warn(f"the model sees only the last {sampler.config.context} tokens of the prompt")
    if len(texts) == 1:
        print(texts[0], end="")
        write_out(sampler, prompts[0], args.max_tokens, (args.seed, 0))
        return
    completions = sampler.complete(prompts, args.max_tokens, [(args.seed, row) for row in range(len(prompts))])
    print("\n---\n".join(sampler.text(prompt + ids) for prompt, (ids, _) in zip(prompts, completions, strict=True)))


if __name__ == "__main__":
    with command():
        main()
