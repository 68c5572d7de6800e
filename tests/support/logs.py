"""Reading logs back with TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def accumulate(run_directory):
    return EventAccumulator(str(run_directory), {"scalars": 0, "tensors": 0}).Reload()


def points(run_directory):
    """Each scalar tag's (step, value) pairs."""
    if not run_directory.is_dir():
        return {}
    events = accumulate(run_directory)
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def values(run_directory, tag):
    return [value for _, value in points(run_directory).get(tag, [])]


def texts(run_directory, tag):
    events = accumulate(run_directory).Tensors(tag)
    return [event.tensor_proto.string_val[0].decode() for event in events]
