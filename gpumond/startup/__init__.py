"""`gpumond run` puts this folder first on PYTHONPATH, so that every Python runs its one module."""
