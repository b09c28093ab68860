import sys

from gaudi_vision.cli import main

sys.exit(main())
