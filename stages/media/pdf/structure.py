"""What PDFium neither heeds nor tells of a PDF: that its pages are only a cover, and a page's unit of length."""

from decimal import Decimal
from itertools import islice
from typing import IO, Any, BinaryIO, cast

from stages.core.errors import RowError

_MOST_NAMES = 3  # in a message
_RIGHTS_MANAGED = "MicrosoftIRMServices Protected PDF.pdf"  # the payload of a wrapper that is older than PDF 2.0


def checked_unit(stream: IO[bytes], index: int | None) -> float | None:
    """Refuses a cover. Gives the page's unit in points, or None if the file is too damaged to say."""
    import pikepdf

    stream.seek(0)
    try:
        with pikepdf.open(cast(BinaryIO, stream), inherit_page_attributes=False) as document:
            _refuse_cover(document)
            return 1 if index is None else _unit(document.pages[index].obj)
    except (pikepdf.PdfError, pikepdf.PasswordError, IndexError):
        return None


def _refuse_cover(document: Any) -> None:
    files = document.attachments
    if _RIGHTS_MANAGED in files or any(
        file.obj.get("/AFRelationship") == "/EncryptedPayload" for file in files.values()
    ):
        raise RowError("encrypted_pdf", "the PDF is only a cover for an encrypted document: save that unprotected")
    if "/Collection" in document.Root and len(files):
        names = ", ".join(f"{file.filename:.80}" for file in islice(files.values(), _MOST_NAMES))
        raise RowError(
            "pdf_portfolio",
            f"the PDF is a portfolio, whose pages are only a cover for {len(files)} file(s) such as {names}: "
            "extract them, as `pdfdetach -saveall` does",
        )


def _unit(page: Any) -> float:
    return float(unit) if isinstance(unit := page.get("/UserUnit"), int | Decimal) and unit > 0 else 1
