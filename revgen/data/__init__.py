"""Named data sets, folders and arrays, each turned into uint8 arrays of one shape."""
