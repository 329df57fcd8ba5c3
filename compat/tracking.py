from _moved import moved

moved(__name__, "flatlm.training.tracking", "flatlm.training.plots", append="append_text")
