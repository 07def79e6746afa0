import sys

from mpnb.cli import main

sys.exit(main())
