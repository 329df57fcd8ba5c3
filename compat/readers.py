from _moved import moved

moved(__name__, "flatlm.text.readers", Row="Record", json_row="json_record")
