"""Folders of images: finding and decoding them, and telling whose or what each is."""
