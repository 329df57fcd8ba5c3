"""How long data.py's questions take: a benchmark's overlap with a large corpus, and the documents of a late step.

python -m benchmarks.inspecting novels.jsonl overlap --megabytes 1000
python -m benchmarks.inspecting novels.jsonl step
"""

import json
import random
import resource
import tempfile
import time
from pathlib import Path

from benchmarks.common import add_parts, existing_file, parser, python
from config_io import load_config
from flatlm.lab.overlap import find_overlap

ITEMS, PLANTED = 10_000, 100


def overlap(texts: list[str], folder: Path, megabytes: int) -> None:
    """The items are random words of the corpus. Some are planted in it, in capitals and with other spaces."""
    rng = random.Random(0)
    vocabulary = [word for word in " ".join(texts[:50]).split() if word.isalpha()]
    items = [" ".join(rng.choices(vocabulary, k=rng.randint(8, 60))) for _ in range(ITEMS)]
    (folder / "items.jsonl").write_text("".join(json.dumps({"text": item}) + "\n" for item in items))
    copy = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()
    with (folder / "corpus.jsonl").open("wb") as file:
        for number, item in enumerate(items[:PLANTED], 1):
            while file.tell() < megabytes * 1e6 * number / PLANTED:
                file.write(copy)
            file.write(json.dumps({"text": "See: " + item.upper().replace(" ", " \n ")}).encode() + b"\n")
    config = load_config(None, [f"data.path={folder / 'corpus.jsonl'}", "data.seq_len=1024"])
    began, busy = time.perf_counter(), time.process_time()
    found, _ = find_overlap(str(folder / "items.jsonl"), config)
    print(
        f"{len(found)} items found of {PLANTED} planted, in {time.perf_counter() - began:.0f} s "
        f"({time.process_time() - busy:.0f} s of CPU); peak {resource.getrusage(0).ru_maxrss / 1024:,.0f} MB"
    )


def step(path: Path, folder: Path) -> None:
    sources = json.dumps([{"path": str(path), "weight": 3}, {"path": "builtin:python"}])
    settings = ["--set", f"data.sources={sources}", f"data.cache_dir={folder}", "train.max_steps=2000000"]
    python("data.py", *settings)
    for number in (1, 1_000_000):
        print(f"--step {number}: {python('data.py', '--step', number, *settings)['seconds']:.1f} s")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("file", type=existing_file, help="JSON Lines with a `text` field")
    add_parts(flags, ["overlap", "step"])
    flags.add_argument("--megabytes", type=int, default=1000, help="of copies of the file, for overlap")
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "overlap" in args.parts:
            with args.file.open(encoding="utf-8") as file:
                overlap([json.loads(line)["text"] for line in file], Path(folder), args.megabytes)
        if "step" in args.parts:
            step(args.file, Path(folder))


if __name__ == "__main__":
    main()
