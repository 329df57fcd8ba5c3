"""Runs lm-evaluation-harness on a flatlm model directly, so that any causal architecture is scored without an export.

The harness's own HFLM class tokenizes, truncates, applies the chat template and scores. This module supplies the logits
and the decoding.
"""

import bisect
import dataclasses
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import lm_eval
import torch
import transformers
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flatlm.common.console import warn
from flatlm.common.errors import UserError, first_line, suggest
from flatlm.common.seeding import seeded
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat.template import portable
from flatlm.tokenizer import END, Tokenizer

BATCH_TOKENS = 2048  # The logits of this many tokens are in memory at once.


def transformers_tokenizer(ours: Tokenizer) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        ours.save(Path(folder))
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.chat_template = ours.chat_template and portable(ours.chat_template)
    if ours.eos is None:  # HFLM needs an EOS token, but the model never sees it.
        theirs.add_special_tokens({"eos_token": END})
    return theirs


class HarnessModel(HFLM):
    """The three methods whose names start with _ are those that the harness's own subclasses of HFLM override."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.generated = 0  # The number of generation requests so far. Each request uses its number as its seed.
        ours = sampler.tokenizer
        with patch("lm_eval.models.huggingface.eval_logger"):  # HFLM warns of every model that it did not load itself.
            super().__init__(
                SimpleNamespace(device=sampler.device, config=transformers.PretrainedConfig()),
                backend="causal",
                tokenizer=transformers_tokenizer(ours),
                max_length=sampler.config.context,
                prefix_token_id=ours.start()[0] if ours.eos is None else None,
                softmax_dtype=torch.float32,
            )

    def tok_encode(self, string: str, *args: Any, **options: Any) -> list[int]:
        if self.sampler.tokenizer.kind == "char":
            self.sampler.tokenizer.encode(string)  # This raises an error that names an unknown character.
        return super().tok_encode(string, *args, **options)

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **options: Any) -> list[tuple[float, bool]]:
        """Score continuations. HFLM rejects one that exceeds the context, so that is scored in parts."""
        parts, owners = [], []
        for number, (texts, context, answer) in enumerate(requests):
            if not answer:
                raise UserError(f"a task has an empty target after {texts[0][-60:]!r}. Correct it, or leave it out")
            size = len(answer) if len(answer) <= self.max_length else max(1, self.max_length // 2)
            for start in range(0, len(answer), size):
                parts.append((texts, context + answer[:start], answer[start : start + size]))
                owners.append(number)
        longest = max((len(context) + len(answer) for _, context, answer in parts), default=1)
        self.batch_size_per_gpu = max(1, BATCH_TOKENS // min(longest, self.max_length))
        totals = [(0.0, True)] * len(requests)
        scored = super()._loglikelihood_tokens(parts, *args, **options)
        for number, (logp, is_greedy) in zip(owners, scored, strict=True):
            totals[number] = totals[number][0] + logp, totals[number][1] and is_greedy
        return totals

    @torch.no_grad()
    def _model_call(self, inps: Tensor) -> Tensor:
        return self.sampler.model(inps)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        asked = [normalize_gen_kwargs(request.args[1], self.max_gen_toks) for request in requests]
        if too_long := [options for options in asked if options["max_gen_toks"] >= self.max_length]:
            warn(f"max_gen_toks leaves no room for the prompt, so completions get {self.max_length // 2} tokens")
            for options in too_long:
                options["max_gen_toks"] = self.max_length // 2
        self.batch_size_per_gpu = len(requests)  # The decoder forms its own batches.
        requests = [SimpleNamespace(args=(r.args[0], options)) for r, options in zip(requests, asked, strict=True)]
        return super().generate_until(requests, disable_tqdm=True)

    def _model_generate(
        self, context: Tensor, attention_mask: Tensor, max_length: int, stop: list[str], do_sample: bool, **options: Any
    ) -> Tensor:
        """Answer each prompt as Transformers' `generate` would answer it alone."""
        neutral = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}
        options = {name: value for name, value in options.items() if value not in (None, neutral.get(name))}
        if unknown := options.keys() - {"temperature", "top_k", "top_p"}:
            raise UserError(f"flatlm cannot decode with {', '.join(sorted(unknown))}. Run lm_eval on an export")
        options = {"temperature": 1.0} | options if do_sample else {"temperature": 0.0}
        sampler = dataclasses.replace(self.sampler, **options)

        def has_stopped(ids: list[int]) -> bool:
            text = self.tokenizer.decode(ids)  # This keeps special tokens, which may be stop strings too.
            return any(string in text for string in stop if string)

        prompts = [ids[real].tolist() for ids, real in zip(context.cpu(), attention_mask.cpu().bool(), strict=True)]
        prompts = [ids or sampler.tokenizer.start() for ids in prompts]
        seeds = range(self.generated, self.generated + len(prompts))
        self.generated = seeds.stop
        answers = [torch.empty(0)] * len(prompts)
        for row in sampler.stream(prompts, max_length - context.shape[1], seeds):
            ids = row.ids
            if has_stopped(ids):
                row.done = True
                ids = ids[: bisect.bisect([ids[:n] for n in range(len(ids))], False, key=has_stopped)]
            answers[row.number] = torch.tensor(ids, dtype=torch.long)
        return torch.cat([context.cpu(), pad_sequence(answers, True, self.tokenizer.pad_token_id)], dim=1)


class Tasks:
    """Loads the harness's tasks or task files once, and raises an error at once for a task that cannot be run."""

    def __init__(self, names: list[str], shots: int | None = None) -> None:
        files = [name for name in names if name.endswith((".yaml", ".yml"))]
        manager = TaskManager(include_defaults=files != names)  # Listing the harness's own tasks is slow.
        for name in names:
            if not (Path(name).is_file() if name in files else name in manager.all_tasks):
                raise UserError(f"there is no task or task file {name}. {suggest(name, manager.all_tasks)}")
        try:
            with seeded(DEFAULT_RANDOM_SEED, DEFAULT_OTHER_SEED):
                self.loaded = manager.load(names)
        except Exception as error:  # A task is a program, and can fail in any way.
            advice = (
                "Check the network and the task's splits. It may need an extra, as in `pip install lm-eval[ifeval]`"
            )
            raise UserError(f"cannot load {', '.join(names)} ({first_line(error)}). {advice}") from None
        for name, task in self.loaded["tasks"].items():  # The harness would refuse these only at the first validation.
            if getattr(task, "UNSAFE_CODE", False):
                raise UserError(f"{name} runs code that the model writes. Run lm_eval on an export, in a sandbox")
            if getattr(task, "MULTIMODAL", False):
                raise UserError(f"{name} needs images or sound, which flatlm's models do not read. Leave it out")
            own = task.get_config("num_fewshot")  # As in the harness, a task that sets 0 shots ignores --shots.
            task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)

    def score(
        self, sampler: Sampler, chat: bool, limit: int | None = None, intervals: bool = True
    ) -> dict[str, dict[str, float]]:
        """Return each task's metrics. With `chat`, questions use the chat template, and examples are earlier turns."""
        for task in self.loaded["tasks"].values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        with seeded(DEFAULT_RANDOM_SEED, DEFAULT_OTHER_SEED):
            report = lm_eval.evaluate(
                HarnessModel(sampler),
                self.loaded,
                limit=limit,
                bootstrap_iters=1000 * intervals,
                log_samples=False,
                apply_chat_template=chat,
                fewshot_as_multiturn=True,
            )
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in scores.items()
                if "," in name and not isinstance(value, str)
            }
            for task, scores in report["results"].items()
        }
