from _moved import moved

moved(
    __name__,
    "flatlm.training.plan",
    "flatlm.training.resolving",
    "flatlm.training.vocabulary",
    "flatlm.training.starting",
    "flatlm.models.building",
    "objectives",
)
