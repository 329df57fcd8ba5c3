from _moved import moved

moved(__name__, "data")
