"""`python -m torch_hbmap` is the `hbmap` command."""

import sys

from torch_hbmap.cli import main

sys.exit(main())
