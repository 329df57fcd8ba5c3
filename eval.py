"""Evaluate a run, a checkpoint, a Transformers folder or a model on the Hugging Face Hub.

python eval.py runs/sft                              score the run's own validation set
python eval.py runs/tiny --data held_out.txt         report loss, perplexity and bits per byte on a text
python eval.py runs/sft runs/dpo --data pairs.jsonl  compare models on chats or preference pairs, in one table
python eval.py runs/rl --rewards numeric_answer      sample completions, and score them with reward functions
python eval.py runs/tiny --tasks piqa,my_task.yaml   run tasks of lm-evaluation-harness
python eval.py runs/base --core                      compute CORE, the benchmark score of DCLM and nanochat

A run's scores are also appended to scores.jsonl in its folder. `python ablate.py runs/*` lists the saved scores.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from config import Config, DataConfig
from config_io import add_trust_flag, split_arguments
from flatlm.common import named
from flatlm.common.console import command, say, table, warn
from flatlm.common.errors import UserError, redact
from flatlm.common.files import without_nan, write_text
from flatlm.common.hardware import DTYPES, choose_device, keep_freed_memory
from flatlm.dataset.corpora import load_corpus
from flatlm.evaluation import rows, scores
from flatlm.evaluation.core import Task, load_bundle, score_core
from flatlm.evaluation.scores import Scores
from flatlm.hf.opening import open_average
from flatlm.lab import ledger
from flatlm.models.building import is_causal, require_causal
from flatlm.models.sampling import Sampler
from flatlm.posttrain.chat import loss_mask
from flatlm.sources.sources import training_sources
from flatlm.training.validation import has_own_loss, load_tasks
from model import Transformer
from pretrained import Pretrained

UNITS = {"ranked": "pairs", "labelled": "answers"}  # What the output calls the examples of these forms of data.


def choose_config(pretrained: Pretrained, args: argparse.Namespace) -> Config:
    """Return the config for reading the evaluation data: the run's own data settings, overridden by the flags."""
    run, context = pretrained.saved and pretrained.saved.config, pretrained.config.context
    if args.data:
        config = rows.config_for_file(pretrained, args.data, args.settings)
        form = "prompts" if args.rewards is not None else args.form or rows.find_form(config.data)
        config = rows.reading(config, "ranked" if form == "pairs" and pretrained.is_reward_model else form)
        if form == "text" and "data.seq_len" not in args.keys:
            config.data.seq_len = run.data.row_length if run else min(context, 1024)
    elif run:
        config = rows.with_settings(rows.config_of_run(pretrained, args.trust_code), args.settings)
    else:
        raise UserError(f"{pretrained.name} is not a run, so it has no validation set. Give --data, --core or --tasks")
    if args.by_position:
        config.data.document_attention = False
        config.data.seq_len = config.data.seq_len if "data.seq_len" in args.keys else context

    # --by-position may go past the context length, to show how the loss behaves there. Learned positions cannot.
    may_exceed = args.by_position and pretrained.config.positions != "learned"
    if config.data.row_length > context and not may_exceed:
        raise UserError(f"--seq-len must be between 1 and the model's context length ({context})")
    if (args.stride or 0) > config.data.row_length:
        raise UserError(f"--stride must be between 1 and --seq-len ({config.data.row_length})")
    if (args.stride or args.by_position) and config.form != "text":
        raise UserError(f"--stride and --by-position need plain text, but this data holds {config.form}")
    if config.form == "prompts":
        configure_sampling(config, run or None, args)
    elif args.rewards is not None:
        raise UserError(f"--rewards needs prompts, but the run's validation set holds {config.form}. Give --data FILE")
    return config


def configure_sampling(config: Config, run: Config | None, args: argparse.Namespace) -> None:
    """Set the length and temperature of the completions, and check that the rewards and tools may be run."""
    rollout = config.rollout
    has_rewards = run and run.form in ("prompts", None) and run.objective != "online_distill"
    if not (has_rewards or "rollout.rewards" in args.keys):
        raise UserError("this model was not trained with reward functions. Name one, as in --rewards numeric_answer")
    code = {"rewards": [r.function for r in rollout.rewards], "tools": rollout.tools}
    for key, names in (code | {"environment": [rollout.environment]}).items():
        for name in filter(None, names):
            if not (f"rollout.{key}" in args.keys or args.trust_code):
                named.require_trust(name, f"the run's rollout.{key} names")
    if "rollout.max_tokens" not in args.keys and not (run and run.form == "prompts"):
        rollout.max_tokens = min(256, config.data.row_length // 2)
    if rollout.max_tokens >= config.data.row_length:
        raise UserError(f"--max-tokens leaves no room for a prompt. Set it below {config.data.row_length}")
    rollout.temperature = args.temperature


def run_objective(model: Transformer, pretrained: Pretrained, config: Config, args: argparse.Namespace) -> Any:
    """Return the run's objective if it can score this data and its loss is not plain cross-entropy, or else None."""
    if not (saved := pretrained.saved) or config.form == "prompts":
        return None
    if args.data and not (config.form in scores.STANDARD and config.form == saved.state.get("form")):
        return None
    may_run = args.trust_code or named.is_trusted(saved.config.objective)
    if not (has_own_loss(saved.config) if may_run else saved.state["has_own_loss"]):
        return None
    objective = pretrained.objective(model, args.trust_code, config.data)
    if objective.needs_reference(objective.config):
        objective.reference = pretrained.reference().load_for_inference(objective.device, args.precision)
    return objective


def score_data(model: Transformer, pretrained: Pretrained, config: Config, args: argparse.Namespace) -> Scores:
    """Score the model on --data, or else on the run's validation or test set."""
    tokenizer, form = pretrained.tokenizer, str(config.form)
    own = run_objective(model, pretrained, config, args)
    if not own or args.by_position:
        require_causal(pretrained.config, "--by-position" if args.by_position else f"scoring these {form}")
    # A run's chat template is stored with its tokenizer, so only keys given with --set can change it.
    if form != "text":
        keys = [key for key in ("chat_template", "template_args") if f"data.{key}" in args.keys]
        loss_mask.set_template(tokenizer, DataConfig(**{key: getattr(config.data, key) for key in keys}))
    if args.data:
        limit = None if form == "text" else args.limit  # For text, --limit counts windows and not records.
        corpora = {str(s.name): load_corpus(s, config, tokenizer, False, limit) for s in training_sources(config.data)}
        for note in (note for corpus in corpora.values() for note in corpus.metadata["notes"]):
            warn(note)
    else:
        corpora = rows.held_out_corpora(pretrained, config, args.test)
    found = {name: rows.first_rows(corpus, config, args.stride, args.limit) for name, corpus in corpora.items()}

    origin = redact(args.data) if args.data else f"{', '.join(found)} ({'test' if args.test else 'validation'})"
    unit = f"windows of {config.data.row_length:,} tokens from" if form == "text" else f"{UNITS.get(form, form)} of"
    results: Scores = {"scored": f"{sum(map(len, found.values())):,} {unit} {origin}"}
    if form == "prompts":
        sampler = Sampler(model, pretrained.config, tokenizer, model.embedding.weight.device, slides=False)
        results["temperature"] = args.temperature
        return results | scores.score_rewards(sampler, config, found, args.samples, args.seed)
    standard = scores.standard_objective(model, tokenizer, config, found)
    if own and form in scores.STANDARD:
        results |= {"objective": own.config.objective} | scores.validate(own, found)
    else:
        results |= scores.validate(standard, found)
        if own:
            results["val_loss"] = scores.validate(own, found)["loss"]
    if not is_causal(pretrained.config):
        warn("the model is not causal, so its scores are its objective's own. For diffusion, they are upper bounds")
    if args.by_position:
        results["by_position"] = scores.loss_by_position(standard, found)
    return results


def score_model(names: list[str], args: argparse.Namespace, tasks: Any, bundle: list[Task]) -> Scores:
    """Run every requested evaluation on one model, or on the average of the weights of several, and save the scores."""
    pretrained = open_average(names, args.weights, args.trust_code)
    pretrained.set_arguments(args.arguments)
    tokenizer, context = pretrained.tokenizer, pretrained.config.context
    needs_data = args.data or args.test or args.by_position or args.rewards is not None or not (tasks or bundle)
    config = choose_config(pretrained, args) if needs_data else None
    if tasks or bundle:
        require_causal(pretrained.config, "--tasks" if tasks else "--core")
        if args.seq_len is not None and not 1 < args.seq_len <= context:
            raise UserError(f"--seq-len must be between 2 and the model's context length ({context})")
    if tasks or bundle or (config and config.form != "ranked"):
        pretrained.require_language_model()
    is_used = dict.fromkeys(["max_tokens", "temperature", "seed"], bool(config and config.form == "prompts"))
    is_used |= dict.fromkeys(["text_field", "stride", "set"], bool(config))
    is_used |= {"form": bool(args.data), "shots": bool(tasks), "chat_template": bool(tasks)}
    for flag in (flag for flag in is_used if getattr(args, flag) and not is_used[flag]):
        warn(f"--{flag.replace('_', '-')} has no effect on this evaluation. `--help` shows where the flag applies")

    model = pretrained.load_for_inference(device := choose_device(args.device), args.precision)
    results: Scores = {"with": " ".join(args.arguments)} if args.arguments else {}
    results |= score_data(model, pretrained, config, args) if config else {}
    if args.test:
        ledger.record_test(names[-1], results)
    windowed = dataclasses.replace(pretrained.config, max_positions=args.seq_len or context)
    if bundle:
        results |= score_core(model, windowed, tokenizer, bundle)
    if tasks:
        chat = tokenizer.chats if args.chat_template is None else args.chat_template
        if chat:
            loss_mask.set_template(tokenizer, DataConfig())
        sampler = Sampler(model, windowed, tokenizer, device)
        results |= {"chat_template": chat, "tasks": tasks.score(sampler, chat, args.limit)}
    scores.save_scores(pretrained, results)
    return results


def table_column(results: Scores) -> dict[str, str]:
    """Format one model's scores as a column of the printed table, keyed by the label of each table row."""
    column: dict[str, str] = {}
    for name, value in results.items():
        if name == "tasks":
            for task, metrics in value.items():
                column |= {f"{task}  {metric}": cell for metric, cell in table_column(metrics).items()}
        elif name == "core":  # The mean is labelled CORE only if it covers all of CORE's tasks and items.
            column |= {} if value is None else {"CORE": column.pop("centered_mean")}
        elif name == "by_position":
            column |= {f"loss at {b['first']:,} to {b['last']:,}": f"{b['loss']:.4f}" for b in value}
        elif name.endswith("_interval"):
            column[name.removesuffix("_interval")] += " (95%: {:.4f} to {:.4f})".format(*value) if value else ""
        elif isinstance(value, float):
            column[name] = f"{value:.4f}"
        else:
            column[name] = f"{value:,}" if type(value) is int else str(value)
    return column


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a run, checkpoint, Transformers folder or hub id")
    parser.add_argument("--average", action="store_true", help="score the average of the models' weights")
    parser.add_argument("--weights", choices=["raw", "average"], help="default: the weights in model.safetensors")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["auto", *DTYPES], default="auto", help="default: bf16 or fp16 on a GPU")
    parser.add_argument("--json", metavar="OUT", type=Path, help="also write the scores to this file")
    add_trust_flag(parser)

    add = parser.add_argument_group("evaluation data (default: the run's validation set)").add_argument
    add("--data", metavar="PATH", help="text, chats or preference pairs, in any format that training reads")
    add("--test", action="store_true", help="score the run's test set; each use is counted in ledger.jsonl")
    add("--form", choices=["text", "chats", "pairs"], help="what --data holds (default: detected from its columns)")
    add("--text-field", help="the column that holds the text (default: the run's, or `text`)")
    meaning = "override keys in data, rollout, model.args or loss.args"
    add("--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help=meaning)
    add("--limit", metavar="N", type=int, help="score only the first N examples of each source or task")
    add("--seq-len", type=int, help="default: the context length; for text, the run's length, or else at most 1024")
    add("--stride", type=int, help="tokens from the start of one window to the next (default: no overlap)")
    add("--by-position", action="store_true", help="also report the loss by position, over the whole context length")
    add("--plot", metavar="PNG", type=Path, default=Path("by_position.png"), help="where --by-position saves its plot")

    add = parser.add_argument_group("sampled completions").add_argument
    add("--rewards", metavar="A,B", nargs="?", const="", help="reward functions (default: the run's)")
    add("--max-tokens", metavar="N", type=int, help="default: the run's, or half of --seq-len, at most 256")
    add("--temperature", metavar="T", type=float, default=0.0, help="default: 0, which is greedy decoding")
    add("--samples", metavar="N", type=int, default=1, help="completions to sample for each prompt (default: 1)")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("benchmarks: CORE, or tasks of lm-evaluation-harness").add_argument
    add("--core", metavar="FOLDER", nargs="?", const="", help="compute CORE (default: download its tasks once)")
    add("--tasks", metavar="A,B", help="the harness's task names, or its YAML task files")
    add("--shots", type=int, help="few-shot examples before each question (default: the task's own number)")
    add("--chat-template", action=argparse.BooleanOptionalAction, help="default: on if the model was trained on chats")
    args = parser.parse_args()
    for flag, path in {"--json": args.json, "--plot": args.plot}.items():
        if path and path.is_dir():  # Say so now, and not after the scoring.
            raise UserError(f"{flag} {path} is a folder. Give the name of a file")

    lowest = {"temperature": 0, "seed": 0, "shots": 0, "samples": 1, "limit": 1, "stride": 1}
    for flag, least in lowest.items():
        if (value := getattr(args, flag)) is not None and value < least:
            raise UserError(f"--{flag} must be at least {least}")
    if args.samples > 1 and not args.temperature:
        raise UserError("greedy decoding always gives the same completion. With --samples, set --temperature above 0")
    for one, other in [("data", "test"), ("core", "tasks"), ("stride", "by_position")]:
        if getattr(args, one) is not None and getattr(args, other):
            raise UserError(f"--{one} cannot be combined with --{other.replace('_', '-')}. Run one at a time")
    short = {"data.text_field": args.text_field, "rollout.rewards": args.rewards, "rollout.max_tokens": args.max_tokens}
    short["data.seq_len"] = args.seq_len
    args.arguments, args.set = split_arguments(args.set)
    args.settings = args.set + [f"{key}={value}" for key, value in short.items() if value not in (None, "")]
    args.keys = {setting.partition("=")[0].strip() for setting in args.settings}
    return args


def main() -> None:
    args = parse_arguments()
    keep_freed_memory()
    tasks = load_tasks(args.tasks.split(",") if args.tasks else [], args.shots)
    bundle = [] if args.core is None else load_bundle(args.core, args.limit)
    groups = {"average": args.models} if args.average else {name: [name] for name in args.models}
    results = {name: score_model(names, args, tasks, bundle) for name, names in groups.items()}

    columns = list(map(table_column, results.values()))
    names = dict.fromkeys(name for column in columns for name in column)
    lines = [[name, *(column.get(name, "") for column in columns)] for name in names]
    say(table([["", *results], *lines] if len(results) > 1 else lines))
    if args.by_position:
        scores.plot_by_position(results, args.plot)
        say(f"wrote {args.plot}")
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        written = {"models": results} if len(results) > 1 else results.popitem()[1]
        write_text(args.json, json.dumps(without_nan(written), indent=2))


if __name__ == "__main__":
    with command():
        main()
