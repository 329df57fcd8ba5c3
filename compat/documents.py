import config
from _moved import adapt_methods, moved
from flatlm.text.documents import Encoder
from forms import RELEASED_FORMS

moved(__name__, "flatlm.text.documents", "flatlm.text.examples")
adapt_methods(Encoder, "pieces text_of texts text_pieces exchanges exchange_pieces", row="record", rows="records")
FORMS = {objective: RELEASED_FORMS.get(form, form) for objective, form in config.FORMS.items()}
