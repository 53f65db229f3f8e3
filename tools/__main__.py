import sys

from ttsconform.tools.cli import main

sys.exit(main())
