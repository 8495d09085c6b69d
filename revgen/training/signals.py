"""Records signals that ask a run to stop, so that it can finish its update and save first."""

import signal
import threading
import time
from typing import Any

SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
SAME_KEYPRESS_SECONDS = 1
"""Launchers forward Ctrl-C to a process that has had it already. Repeats this quick are ignored."""


class Listener:
    """Holds the number of the first signal, or 0. A second Ctrl-C interrupts at once."""

    number, time = 0, 0.0

    def listen(self) -> None:
        """Take over the signals. Lightning puts the earlier handlers back when its fit ends."""
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if not self.number:
            self.number, self.time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.time > SAME_KEYPRESS_SECONDS:
            raise KeyboardInterrupt
