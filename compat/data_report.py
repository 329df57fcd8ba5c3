from _moved import moved

moved(__name__, "flatlm.tools.data_report", "flatlm.training.data_statistics")
