"""Reports each data source's size and what was dropped from it, for the plan, summary.json and checkpoints."""

from typing import Any

from data import Data
from flatlm.common.console import table
from flatlm.dataset.documents import encoder_class
from flatlm.dataset.examples import DocumentRows


def statistics(data: Data) -> list[dict[str, Any]]:
    """Return the sizes and the counts of dropped records for each training, validation and test set."""
    training, shares, parts = {name: feed.rows for name, feed in data.feeds.items()}, data.shares(), []
    for use, sets in {"train": training, "validation": data.validation, "test": data.test}.items():
        for name, rows in sets.items():
            corpus = rows.corpus
            counts = {} if corpus.start else dict(corpus.metadata["counts"])  # A held-out part has its source's counts.
            if isinstance(rows, DocumentRows) and rows.cut:
                counts["long documents cut"] = rows.cut
            share, streaming = (shares[name], data.sources[name].streaming) if use == "train" else (None, False)
            about = {"use": use, "name": name, "share": share, "streaming": streaming}
            sizes = {"documents": len(corpus.documents()), "rows": len(rows), "tokens": len(corpus), "counts": counts}
            parts.append(about | {"digest": corpus.metadata["digest"]} | sizes)
    return parts


def notes(data: Data) -> list[str]:
    """Return the warnings about each source, without repeats. A held-out part has the same ones as its source."""
    every = [*((name, feed.rows) for name, feed in data.feeds.items()), *data.validation.items()]
    said = [f"{name}: {note}" for name, rows in every for note in rows.corpus.metadata.get("notes", [])]
    for name, feed in data.feeds.items():
        warnings = encoder_class(data.config).warnings(feed.rows.corpus.metadata["counts"], data.tokenizer)
        said += [f"{name}: {warning}" for warning in warnings]
    return list(dict.fromkeys(said))


def describe_data(data: Data, duplicated: dict[str, float] | None = None) -> str:
    """Return the table of data sources.

    `duplicated` maps each training source to its share of duplicates. Computing that reads the whole index, so train.py
    leaves it out.
    """
    rows = [["data", "", "share", "documents", "examples", "tokens", "duplicated" if duplicated else "", ""]]
    for part in statistics(data):
        remarks = ["in the stream's first block"] if part["streaming"] else []
        remarks += [f"{count:,} {what}" for what, count in part["counts"].items() if what != "chats"]
        is_trained = part["use"] == "train"
        share = f"{part['share']:.0%}" if is_trained else ""
        sizes = [f"{part[unit]:,}" for unit in ("documents", "rows", "tokens")]
        repeats = f"{duplicated[part['name']]:.1%}" if duplicated and is_trained else ""
        rows.append([f"  {part['use']}", part["name"], share, *sizes, repeats, ", ".join(remarks)])
    return table(rows)
