"""Reading dumps of the shapes that ProcessGroupNCCL writes, and one of gloo's own."""

import pickle

import pytest
import torch
import torch.distributed as dist

from gpumond.client.cuda import flight_recorder
from gpumond.model.health.heartbeats import Collective


def entry(name, number, *, is_done=False):
    is_p2p = not name.startswith("all_")
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": 0 if is_p2p else number,
        "p2p_seq_id": number if is_p2p else 0,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[2, 3]],
        "state": "completed" if is_done else "scheduled",
        "retired": is_done,
        "is_p2p": is_p2p,
    }


@pytest.fixture
def pending(monkeypatch):
    def pending(enqueued, completed, entries):
        def dump(**options):
            counts = {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
            fields = {"pg_status": {"0": counts}, "pg_config": {"0": {"ranks": "[0, 1, 2]"}}}
            if options["includeCollectives"]:
                fields["entries"] = list(entries)
            return pickle.dumps(fields)

        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace", dump, raising=False)
        return [each for each in flight_recorder.recorded_collectives() if not each.is_done]

    monkeypatch.setattr(flight_recorder, "distributed_rank", lambda: (0, 3))
    return pending


def test_the_parts_of_a_finished_batch_are_not_pending(pending):
    batch = [entry("send 0->1", 4), entry("recv 0<-1", 4), entry("coalesced", 4, is_done=True)]
    found = pending(9, 4, [*batch, entry("all_reduce", 9)])
    assert found == [Collective("all_reduce", 9, "0", 6, ranks=3)]


@pytest.mark.parametrize("number", [7, 1200])
def test_a_receive_is_pending_whatever_number_the_last_collective_had(pending, number):
    entries = [entry("all_reduce", number, is_done=True), entry("recv 0<-1", 7)]
    assert pending(7, number, entries) == [Collective("recv 0<-1", 7, "0", 6)]


def test_a_send_of_a_cuda_graph_is_not_pending_in_a_group_at_rest(pending):
    assert pending(9, 9, [entry("send 0->1", 1), entry("all_reduce", 9, is_done=True)]) == []


def test_entries_are_not_read_under_blocking_wait(pending):
    entries = iter([entry("all_reduce", 1)])
    assert pending(-1, -1, entries) == []
    assert list(entries)


@pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="too old")
def test_gloo_s_collectives_are_read(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(torch.ones(5))
        last = flight_recorder.recorded_collectives()[-1]
    finally:
        dist.destroy_process_group()
    assert (last.name, last.number, last.elements) == ("all_reduce", 1, 5)
