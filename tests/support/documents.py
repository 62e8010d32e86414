"""PDFs whose pages can be told apart."""

from reportlab.pdfgen.canvas import Canvas


def write_pdf(path, pages, **options):
    """Each page is 100 by 200 points, and as grey as its number."""
    canvas = Canvas(str(path), pagesize=(100, 200), **options)
    for number in range(1, pages + 1):
        canvas.setFillGray(number / 20)
        canvas.rect(0, 0, 100, 200, stroke=0, fill=1)
        canvas.showPage()
    canvas.save()
    return path
