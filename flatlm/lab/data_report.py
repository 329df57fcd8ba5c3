"""Build the data's cache ahead of training, and look into the data.

python data.py --config configs/25m.yaml --tokens 1e9    statistics, duplicates and some rows
python data.py --config RUN/config.yaml --step 4120      the documents of one step
python data.py --config configs/25m.yaml --overlap FILE  a benchmark's items that are in the training text
"""

import dataclasses
import math

import numpy as np
from tqdm import tqdm

from config import Config
from config_io import config_parser, load_config
from data import Data
from flatlm.common.console import say, table, warn
from flatlm.common.errors import UserError
from flatlm.dataset.examples import TRAINED, Example
from flatlm.dataset.mixture import Feed
from flatlm.dataset.streaming import StreamFeed
from flatlm.dataset.token_cache import Corpus
from flatlm.lab.overlap import overlap_report
from flatlm.lab.step_report import EXCERPT, step_report
from flatlm.setup.data_stats import describe, notes
from flatlm.setup.plan import total_steps
from flatlm.setup.resolve_config import resolve
from flatlm.sources.sources import cache_folder
from flatlm.tokenizer import Tokenizer
from loss import objective_class

COMMONEST = 3  # documents that are shown of each source


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """The example as text, with the tokens that are trained between « and »."""
    trained = np.arange(len(example.ids)) > 0 if example.flags is None else example.flags & TRAINED > 0
    runs = np.split(example.ids, np.flatnonzero(np.diff(trained)) + 1)
    texts = ["".join(tokenizer.spell(run, inside=index > 0, special=True)) for index, run in enumerate(runs)]
    return "".join(f"«{text}»" if index % 2 else text for index, text in enumerate(texts))


def trained_part(feed: Feed) -> Corpus:
    """A stream is judged by its first block, whose end is held out."""
    held = feed.held_out or feed.sealed
    if isinstance(feed, StreamFeed) and held:
        return dataclasses.replace(feed.rows.corpus, stop=held.start)
    return feed.rows.corpus


def duplicates(corpus: Corpus, tokenizer: Tokenizer) -> tuple[float, list[list[str]]]:
    """The share of the documents that repeat an earlier one, and a line for each of the commonest."""
    documents = corpus.documents()
    is_first_part = np.diff(corpus.note_offsets[: documents.stop], prepend=-1) != 0  # a passage may have been cut out
    numbers = np.flatnonzero(is_first_part)
    _, firsts, counts = np.unique(corpus.fingerprints[numbers], return_index=True, return_counts=True)
    lines = []
    for index in np.argsort(-counts, kind="stable")[:COMMONEST]:
        if counts[index] > 1:
            document = numbers[firsts[index]]
            text = tokenizer.decode(corpus.document(document)[:EXCERPT])[:EXCERPT]
            lines.append([f"  {counts[index]:,} times", corpus.place(document)[0], repr(text)])
    return 1 - len(counts) / len(numbers), lines


def survey(config: Config, stream_tokens: float | None) -> None:
    config, tokenizer, _ = resolve(config)
    data = Data(config, tokenizer)
    size, steps = config.train.batch_size, total_steps(config, data)
    for stream in data.streams:
        stream.keep_blocks = True
    data.begin_training()
    data.plan(steps)
    data.start()
    repeated = {name: duplicates(trained_part(feed), tokenizer) for name, feed in data.feeds.items()}
    say(describe(data, {name: share for name, (share, _) in repeated.items()}))
    for note in notes(data):
        warn(note)
    for name, (_, lines) in repeated.items():
        if lines:
            say(f"the commonest documents of {name}:\n{table(lines)}")
    for rows, index in data.take(min(size, 2)):
        say(f"--- a row of the first batch; «trained tokens» are marked ---\n{marked(rows[index], tokenizer)[:2000]}")
    if data.streams:
        steps = math.ceil(stream_tokens / data.tokens_per_row / size) if stream_tokens else steps
        read_ahead = 2 * config.rollout.interval
        for _ in tqdm(range(steps + read_ahead), "caching streams", unit=" steps", disable=None):
            data.take(size)
    say(f"cached in {cache_folder(config.data)}")


def main() -> None:
    parser = config_parser(__doc__)
    parser.add_argument("--demo", action="store_true", help="apply the config's demo block")
    jobs = parser.add_mutually_exclusive_group()
    jobs.add_argument("--tokens", type=float, metavar="N", help="of streams to cache (default: the whole run's)")
    jobs.add_argument("--step", type=int, metavar="N", help="list this step's documents")
    jobs.add_argument("--overlap", metavar="FILE", help="find this file's items in the training text")
    parser.add_argument("--checkpoint", metavar="MODEL", help="with --step: each document's loss under this model")
    args = parser.parse_args()
    if args.checkpoint and args.step is None:
        raise UserError("--checkpoint scores the documents of a step. Add --step N")
    config = load_config(args.config, args.set, args.demo)
    config.trust_code = args.trust_code
    if args.step is not None:
        say(step_report(config, args.step, args.checkpoint))
    elif args.overlap:
        objective_class(config).settle_config(config)  # which says whether the rows are text or chats
        config.data.seq_len = config.data.seq_len or 1  # nothing is tokenized
        say(overlap_report(args.overlap, config))
    else:
        survey(config, args.tokens)
