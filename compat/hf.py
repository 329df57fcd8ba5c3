from _moved import moved

moved(__name__, "flatlm.models.hf", "flatlm.models.hf_export", "flatlm.models.stored")
