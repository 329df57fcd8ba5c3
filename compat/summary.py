from typing import Any

import train
from _moved import moved
from flatlm.training.summary import last_words
from run import Run

moved(__name__, "flatlm.training.summary")
finish = train.finish


def closing_words(run: Run, summary: dict[str, Any]) -> str:
    return last_words(summary, run.config, run.objective.score, run.tracker.last_sample, run.tokenizer.chats)
