import sys

from experiments.zoo.running import main

if __name__ == "__main__":
    sys.exit(main())
