from _moved import moved
from flatlm.training import validation
from run import Run

moved(__name__, "flatlm.training.validation")


def validate(run: Run) -> dict[str, float]:
    return validation.score(run.objective, run.data, run.loader.splitter, run.engine.gather)


def record_scores(run: Run, scores: dict[str, float], scheduled: bool) -> None:
    objective = run.objective
    run.progress.record_scores(scores, objective.score, objective.higher_is_better)
    if scheduled:
        run.progress.spend_patience(scores[objective.score], objective.higher_is_better, run.config.eval.min_delta)


def sample(run: Run) -> None:
    run.tracker.sample(run.progress.step, validation.write_sample(run.sampler, run.config, run.data))


def scalars(run: Run) -> dict[str, float]:
    return validation.read_scalars(run.engine)
