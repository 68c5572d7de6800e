"""When a process has done its work and lives on: its end is then no failure, nor its silence."""

import math
import threading

from gpumond.client.process.idle import is_at_prompt
from gpumond.client.record.marks import Start
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.steps import Stepper

_SHORT_TASK_S = 0.1  # writing each task takes a millisecond or two


class Rest:
    """A notebook rests from its prompt on, and a worker outside the tasks that train."""

    def __init__(self, recorder: Recorder, stepper: Stepper) -> None:
        self.is_pool_worker = self.is_daemon = False
        self.last_step: Start | None = None  # when the rest began
        self._recorder = recorder
        self._stepper = stepper
        self._regions_timed: int | None = None
        self._steps_begun = 0
        self._written_at = -math.inf

    def end_task(self) -> bool:
        """Whether it is to be written now: it had steps, or regions and was not one of a rush."""
        recorder, stepper, now = self._recorder, self._stepper, self._recorder.clock()
        if (step := stepper.training_step) is not None:
            stepper.end_step(step)
        has_regions = recorder.regions_timed != self._regions_timed
        is_due = has_regions and now - self._written_at > _SHORT_TASK_S
        if not is_due and stepper.steps_begun == self._steps_begun:
            return False
        self.last_step, self._steps_begun = step, stepper.steps_begun
        self._regions_timed, self._written_at = recorder.regions_timed, now
        return True

    def is_resting(self) -> bool:
        recorder, step = self._recorder, self._stepper.training_step
        if self.is_pool_worker:
            return step is self.last_step
        if is_at_prompt() and recorder.positions().keys() <= {threading.main_thread().ident}:
            self.last_step, self._regions_timed = step, recorder.regions_timed
        return step is self.last_step and recorder.regions_timed == self._regions_timed
