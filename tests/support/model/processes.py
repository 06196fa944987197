"""Hooks and workers as processes that take turns on the simulated clock, and can be killed.

A hook runs in the caller's thread, and its sleep moves the clock. A worker has a thread of its
own, which runs only while all others wait, so a run depends on nothing but its steps.
"""

import threading

from tests.support.clock import FakeClock


class Killed(BaseException):
    """Raised again at each later step, so a finally block changes nothing, as after SIGKILL."""


class SharedClock(FakeClock):
    def __init__(self):
        super().__init__(start=1_800_000_000)
        self.process = None  # that runs now
        self._horizon = 0  # until which the caller's thread sleeps

    def sleep(self, seconds):
        if self.process:
            self.process.sleep(seconds)
        else:
            self.advance(seconds)

    def advance(self, seconds):
        sleeper, self.process = self.process, None
        self._horizon = self._elapsed + seconds
        try:
            super().sleep(seconds)
        finally:
            self.process = sleeper

    def skip(self, seconds):
        """Move on, if nobody else has a turn meanwhile. It saves two switches of thread."""
        end = self._elapsed + seconds
        alone = end <= self._horizon and not (self._due and self._due[0][0] <= end)
        if alone:
            self._elapsed = end
        return alone

    def step_process(self):
        if self.process:
            self.process.step()


class Process:
    def __init__(self, node, name, kill_at=None):
        self.node, self.name, self.clock = node, name, node.clock
        self.kill_at = kill_at  # the number of steps that it has left
        self.alive = True

    def run(self, work):
        """Return whether the work ended by itself."""
        caller, self.clock.process = self.clock.process, self
        self.node.processes.append(self)
        try:
            work()
            return self.alive
        except Killed:
            self.node.counts[f"{self.name} killed"] += 1
            return False
        finally:
            self.alive, self.clock.process = False, caller
            self.node.processes.remove(self)

    def step(self):
        """Mark a place where a kill can land: each write, request to Slurm and wait."""
        if self.kill_at is not None:
            self.kill_at -= 1
            self.alive = self.alive and self.kill_at >= 0
        if not self.alive:
            raise Killed

    def sleep(self, seconds):
        self.step()
        self.clock.advance(seconds)
        self.step()

    def kill(self):
        self.alive = False

    def notice_flags(self):
        pass


class Worker(Process):
    def __init__(self, node, name, work, kill_at=None):
        super().__init__(node, name, kill_at)
        self._my_turn, self._their_turn = threading.Lock(), threading.Lock()
        self._my_turn.acquire()
        self._their_turn.acquire()
        self._thread = threading.Thread(target=self._main, args=(work,), daemon=True)
        self._sleeps, self._condition, self._error = 0, None, None
        self._resume_after(0.1)

    def sleep(self, seconds):
        self.wait(seconds, None)

    def wait(self, seconds, condition):
        """Sleep, but only until the condition holds. It saves the polling of a flag file."""
        self.step()
        if condition and condition():
            return True
        if not self.clock.skip(seconds):
            self._condition = condition
            self._resume_after(seconds)
            self._their_turn.release()
            self._my_turn.acquire()
            self.clock.process = self
        self.step()
        return bool(condition and condition())

    def notice_flags(self):
        if self._condition and self._condition():
            self._resume_after(0.1)

    def kill(self):
        self.alive = False
        self._resume(self._sleeps)

    def _resume_after(self, seconds):
        self.clock.after(seconds, lambda sleeps=self._sleeps: self._resume(sleeps))

    def _resume(self, sleeps):
        if sleeps != self._sleeps:
            return
        self._sleeps, self._condition, caller = sleeps + 1, None, self.clock.process
        if sleeps:
            self._my_turn.release()
        else:
            self._thread.start()
        self._their_turn.acquire()
        self.clock.process = caller
        if self._error:
            raise self._error

    def _main(self, work):
        try:
            self.run(work)
        except BaseException as error:
            self._error = error
        self._their_turn.release()
