import sys

from d9mlint.commands.main import main

sys.exit(main())
