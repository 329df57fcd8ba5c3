import codecs

from _moved import moved
from flatlm.common.textfiles import guess_encoding, is_text

moved(__name__, "flatlm.common.textfiles")
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def sniff(head: bytes) -> str | None:
    marked = next((encoding for bom, encoding in BOMS.items() if head.startswith(bom)), None)
    encoding = marked or codecs.lookup(guess_encoding(head) or "utf-8").name.replace("cp1252", "utf-8")
    return encoding if is_text(head.decode(encoding, errors="replace")) else None
