"""Reading image data sets: formats, labels, decoding, resizing and streaming."""
