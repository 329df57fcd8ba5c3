from _moved import moved

moved(
    __name__, "flatlm.text.records", "flatlm.text.readers", "flatlm.text.tables", Row="Record", json_row="json_record"
)
