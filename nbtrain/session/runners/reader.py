"""Runs a fit as the user's own loop asks for its events."""

import signal
import weakref
from typing import Any

from nbtrain import events
from nbtrain.fit.loop import Events
from nbtrain.session.runners import exiting
from nbtrain.session.runners.runner import Runner


class ReaderRunner(Runner):
    """The runner of `Trainer.events`. Closing its events ends the fit as a stop does."""

    def run(self, trainer: Any, course: Events) -> Events:
        stream = self._read(trainer, course)
        self._stream = weakref.ref(stream)  # when the user lets go of it, it closes
        return stream

    def give_way(self, action: str) -> None:
        if (stream := self._stream()) and (self._catcher.in_readers_hands or not self.is_active):
            stream.close()
        super().give_way(action)

    def _read(self, trainer: Any, course: Events) -> Events:
        self.begin(trainer)
        exiting.register(self)
        has_left = False
        for event in course:
            if has_left:
                continue
            if isinstance(event, events.End):
                yield event
                continue
            self.live.push()
            self._catcher.in_readers_hands = True
            try:
                with self._users_turn():
                    yield event
            except GeneratorExit:
                has_left, self.has_raised_interrupt = True, self.status.signal == signal.SIGINT
                self.stop()
            self._catcher.in_readers_hands = False
            with self.status:
                self.live.pull()
