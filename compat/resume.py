from _moved import moved

moved(__name__, "flatlm.training.continuing", "flatlm.training.run_folder")
