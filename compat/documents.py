import config
from _moved import adapt_methods, moved
from flatlm.text.documents import Encoder
from forms import RELEASED_FORMS

moved(__name__, "flatlm.text.plain", "flatlm.text.documents", "flatlm.text.examples")
adapt_methods(Encoder, "pieces texts exchanges", rows="records")
METHODS = {
    "text_of": lambda self, row: self.plain.text_of(row),
    "text_pieces": lambda self, rows, tokenizer: self.plain.pieces(rows, tokenizer),
    "exchange_pieces": lambda self, rows, tokenizer: self.conversations.pieces(rows, tokenizer),
    "fit": lambda self, sequence: self.conversations.fit(sequence) if len(sequence.ids) > self.room else sequence,
}
for name, method in METHODS.items():
    setattr(Encoder, name, method)
FORMS = {objective: RELEASED_FORMS.get(form, form) for objective, form in config.FORMS.items() if form}
