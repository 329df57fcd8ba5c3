from _moved import moved

moved(__name__, "flatlm.text.chat", "flatlm.text.template")
