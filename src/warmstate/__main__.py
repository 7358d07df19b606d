import os
import sys

# `python -m` puts the current folder first on the import path, where any random.py would be run.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from warmstate.cli import main

sys.exit(main())
