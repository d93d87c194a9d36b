import sys

from recpatch.cli import main

sys.exit(main())
