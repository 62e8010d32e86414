"""From an image's address to its pixels: fetch, decode, pages, and pan and scan."""
