import sys

from gaudi_report.cli import main

sys.exit(main())
