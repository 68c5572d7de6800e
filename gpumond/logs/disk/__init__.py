"""Files and directories, on a disk that may fail and that other users may share."""
