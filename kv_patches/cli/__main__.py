import sys

from kv_patches.cli import main

sys.exit(main())
