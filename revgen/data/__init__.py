"""Folders, archives, arrays and named data sets, each turned into images of one shape and type.

`sources.read` picks a reader (`folder`, `arrays` or `named`). The reader surveys some of its
images, chooses their `form`, prepares all of them in it, and returns a Collection. `arrangement`
then decides the classes and the split.
"""
