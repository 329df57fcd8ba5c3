import train
from _moved import moved
from flatlm.models.checkpoint import Checkpoint
from flatlm.training.progress import Progress
from flatlm.training.saving import Slots
from run import Run

moved(__name__, "flatlm.training.saving")
save = train.save


def contents(run: Run, weights: dict[str, str]) -> list[tuple[str, Slots]]:
    return run.saver.contents(weights)


def restore(run: Run, saved: Checkpoint) -> None:
    state = run.saver.restore(saved)
    run.progress = Progress(**state["progress"])
    run.data.load_state_dict(state["data"])
    run.objective.load_state_dict(state["objective"])
