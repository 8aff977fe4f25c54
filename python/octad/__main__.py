import sys

from octad.cli import main

sys.exit(main())
