"""Folders, arrays and named data sets, each turned into uint8 images of one shape.

`sources.read` picks a reader (`folder`, `arrays` or `named`), which prepares the pictures and
returns a Collection. `arrangement` then decides its classes, split and channels.
"""
