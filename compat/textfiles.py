from _moved import moved

moved(__name__, "flatlm.common.textfiles")
