import sys

from gaudi_audio.cli import main

sys.exit(main())
