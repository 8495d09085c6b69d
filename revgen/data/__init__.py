"""Data loading: folders, archives, arrays and named data sets become images of one shape and dtype.

Start at `sources.read`, which picks a reader (`file_reader`, `array_reader` or `named`). The reader
surveys a sample of its images, chooses an `ImageSpec` (size, channels and dtype), converts every
image to that spec and returns `LoadedImages`. `splitting` then numbers the classes and chooses the
held-out images, which gives the `ImageSet` that training uses.

In this package, a "picture" is an ordinary grey, RGB or RGBA image, as opposed to an array of
measurements with any number of bands.
"""
