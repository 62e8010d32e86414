"""From the samples in a file to 8-bit sRGB."""
