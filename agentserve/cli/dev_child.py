"""The program that `agentserve dev` spawns: a pipe's descriptor, then the command line's arguments."""

import sys

from agentserve.cli import main
from agentserve.server.process.main import stop_when_orphaned

if __name__ == "__main__":
    stop_when_orphaned(int(sys.argv.pop(1)))
    main()
