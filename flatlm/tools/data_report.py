"""Build the data's cache ahead of training, and show its statistics and some rows.

python data.py --config configs/25m.yaml --tokens 1e9
"""

import math
from typing import Any

import numpy as np
from tqdm import tqdm

from config_io import config_parser, load_config
from console import say, table
from data import Data
from documents import TRAINED
from layouts import Documents, Example, Rows
from sources import cache_folder
from tokenizer import Tokenizer


def facts(name: str, rows: Rows, use: str, share: float | None = None, streaming: bool = False) -> dict[str, Any]:
    corpus = rows.corpus
    counts = {} if corpus.start else dict(corpus.facts["counts"])  # a held-out fraction would repeat its source's
    if isinstance(rows, Documents) and rows.cut:
        counts["long documents cut"] = rows.cut
    sizes = {"documents": len(corpus.documents()), "rows": len(rows), "tokens": len(corpus), "counts": counts}
    return {"use": use, "name": name, "share": share, "streaming": streaming, "digest": corpus.facts["digest"], **sizes}


def statistics(data: Data) -> list[dict[str, Any]]:
    whole = sum(source.weight for source in data.sources.values())
    training = [facts(n, data.feeds[n].rows, "train", s.weight / whole, s.streaming) for n, s in data.sources.items()]
    return training + [facts(name, rows, "validation") for name, rows in data.validation.items()]


def describe(data: Data) -> str:
    rows = [["data", "", "share", "documents", "rows", "tokens", ""]]
    for part in statistics(data):
        notes = ["in the stream's first block"] if part["streaming"] else []
        notes += [f"{count:,} {what}" for what, count in part["counts"].items() if what != "chats"]
        share = f"{part['share']:.0%}" if part["share"] else ""
        sizes = [f"{part[unit]:,}" for unit in ("documents", "rows", "tokens")]
        rows.append([f"  {part['use']}", part["name"], share, *sizes, ", ".join(notes)])
    return table(rows)


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """The example as text, with the tokens that are trained between « and »."""
    trained = np.arange(len(example.ids)) > 0 if example.flags is None else example.flags & TRAINED > 0
    texts = [tokenizer.decode(run, special=True) for run in np.split(example.ids, np.flatnonzero(np.diff(trained)) + 1)]
    return "".join(f"«{text}»" if index % 2 else text for index, text in enumerate(texts))


def main() -> None:
    from plan import resolve, total_steps  # which imports this file

    parser = config_parser(__doc__)
    parser.add_argument("--demo", action="store_true", help="apply the config's demo block")
    parser.add_argument("--tokens", type=float, metavar="N", help="of streams to cache (default: the whole run's)")
    args = parser.parse_args()
    config, tokenizer, _ = resolve(load_config(args.config, args.set, args.demo))
    data, size = Data(config, tokenizer), config.train.batch_size
    for stream in data.streams:
        stream.keep_blocks = stream.in_training = True
    data.start()
    say(describe(data))
    for rows, index in data.take(min(size, 2)):
        say(f"--- a row of the first batch; «trained tokens» are marked ---\n{marked(rows[index], tokenizer)[:2000]}")
    if data.streams:
        steps = math.ceil(args.tokens / data.tokens_per_row / size) if args.tokens else total_steps(config, data)
        read_ahead = 2 * config.rollout.interval
        for _ in tqdm(range(steps + read_ahead), "caching streams", unit=" steps", disable=None):
            data.take(size)
    say(f"cached in {cache_folder(config.data)}")
