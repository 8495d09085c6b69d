"""Files on disk: models and their migrations, the records of runs, and atomic writes."""
