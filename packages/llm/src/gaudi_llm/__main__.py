import sys

from gaudi_llm.cli import main

sys.exit(main())
