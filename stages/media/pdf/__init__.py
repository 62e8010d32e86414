"""Checks on a PDF, for what PDFium passes over in silence."""
