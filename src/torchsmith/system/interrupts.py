"""Ctrl-C and a request to end, as exceptions."""

import signal
import sys


def raise_on_interrupts() -> None:
    """So that child processes are ended, and drafts removed, on the way out."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.unraisablehook = _keep_interrupt


def _keep_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised inside a finalizer, even Ctrl-C. The next call after it raises that again."""
    if not isinstance(interrupt := dropped.exc_value, KeyboardInterrupt | SystemExit):
        sys.__unraisablehook__(dropped)
        return

    def on_event(_frame: object, event: str, _argument: object) -> None:
        if event in ("call", "c_call"):
            raise interrupt

    # Sending the signal again would raise it in this hook, which Python treats as it does a finalizer.
    sys.setprofile(on_event)
