"""`python -m tests.models NAME FOLDER` writes one of the test models into a folder."""

import sys
from pathlib import Path

from tests.support.models import make_model

make_model(sys.argv[1], Path(sys.argv[2]))
