"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to save and stop."""

import signal
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    def __init__(self) -> None:
        """Until `listen`, there is nothing to save, so Ctrl-C and SIGTERM end the job at once."""
        self.signal = 0
        self.listen((signal.SIGUSR1,))

    def listen(self, signals: tuple[signal.Signals, ...] = SIGNALS) -> None:
        for number in signals:
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:  # a second Ctrl-C doesn't wait for the step
            raise KeyboardInterrupt
        self.signal = number
