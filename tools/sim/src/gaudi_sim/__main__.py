import sys

from gaudi_sim.cli import main

sys.exit(main())
