import sys

from accel.launchers.cli import main

if __name__ == "__main__":
    sys.exit(main())
