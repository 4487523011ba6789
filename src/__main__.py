"""`python -m fulmen`."""

import sys

from .trainer.command import main

sys.exit(main())
