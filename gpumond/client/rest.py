"""When a process has done its work and lives on: its end is then no failure, nor its silence."""

import threading

from gpumond.client.process.idle import is_at_prompt
from gpumond.client.record.marks import Start
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.steps import Stepper


class Rest:
    """A notebook rests from its prompt on, and a pool's worker outside the tasks that train."""

    def __init__(self, recorder: Recorder, stepper: Stepper) -> None:
        self.is_pool_worker = False
        self._recorder = recorder
        self._stepper = stepper
        self.last_step: Start | None = None  # when the rest began
        self._regions_timed: int | None = None

    def end_task(self) -> bool:
        """Whether that task of the pool had steps."""
        step, earlier = self._stepper.training_step, self.last_step
        if step is not None:
            self._stepper.end_step(step)
        self.last_step = step
        return step is not earlier

    def is_resting(self) -> bool:
        recorder, step = self._recorder, self._stepper.training_step
        if self.is_pool_worker:
            return step is self.last_step
        if is_at_prompt() and recorder.positions().keys() <= {threading.main_thread().ident}:
            self.last_step, self._regions_timed = step, recorder.regions_timed
        return step is self.last_step and recorder.regions_timed == self._regions_timed
