"""How this program runs itself again as a child process."""

import sys

#: The command line that runs this program, installed or as the single file.
PROGRAM = (sys.executable,) if getattr(sys, "frozen", False) else (sys.executable, "-P", "-m", "edge")
#: The first argument of a child. Its role follows.
CHILD_ARGUMENT = "_child"
#: After a role: this child is the role's fork server, or was forked from it.
FORK_SERVER_ARGUMENT = "fork"
