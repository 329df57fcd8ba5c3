from _moved import moved, old_arguments
from flatlm.text import sources

moved(__name__, "flatlm.text.sources", place="kind_of", read_rows="read_records", Row="Record")
numbered = old_arguments(sources.numbered, rows="records")
