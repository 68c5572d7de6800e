from gpumond.logs.reader import read_run
from gpumond.logs.spool import Spool
from gpumond.model.samples import Gpu, Sample
from gpumond.sinks.tensorboard import TensorBoardSink
from tests.support.logs import texts


def test_a_method_that_comes_and_goes_is_recorded_each_time_but_seldom_rewrites_the_card(tmp_path):
    spool = Spool(tmp_path, capacity=1000, say=print)
    sink = TensorBoardSink(spool, 1.0)
    methods = ["odd", "even"] * 50 + ["last"] * 100
    for step, method in enumerate(methods):
        sink.write(Sample(Gpu(0), step, 1e9 + step, 1.0, "nvml", {"health/up": 1}, {"x": method}))
    sink.close(60)
    records = [record for entry in read_run(tmp_path / "gpu_0") for record in entry.records("gpu")]
    assert [record["methods"]["x"] for record in records] == methods[:101]
    cards = texts(tmp_path / "gpu_0", "gpu")
    assert len(cards) <= 3
    assert "By last" in cards[-1]
