import sys

from common.compare.command import main

sys.exit(main())
