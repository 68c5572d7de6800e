"""Runs a script as it is, once its libraries are imported and the lock of a directory is free.

So the next run imports while the last one trains, and the GPU never serves two.
"""

import fcntl
import importlib.util
import os
import runpy
import sys
from pathlib import Path

import torch._dynamo

if importlib.util.find_spec("torchvision"):
    import torchvision  # noqa: F401

lock, *sys.argv = sys.argv[1:]
fcntl.flock(descriptor := os.open(lock, os.O_RDONLY), fcntl.LOCK_EX)
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
if torch.cuda.is_initialized():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
fcntl.flock(descriptor, fcntl.LOCK_UN)
