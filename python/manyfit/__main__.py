"""The `manyfit` command."""

import signal
import sys

from manyfit import _native


def main() -> int:
    # Python's own handler would wait for the command to end. A signal that was ignored stays so.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
