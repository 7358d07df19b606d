import sys

from warmstate.cli import main

sys.exit(main())
