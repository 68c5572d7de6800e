"""Job logs that are too large or malformed. Each function spoils a rank that has logged."""

import os
import struct
import time
import zlib

from tensorboard.compat.proto import event_pb2

from gpumond.logs.framing import frame


def append(rank, data):
    with rank.file.open("ab") as file:
        file.write(data)


def append_record(rank, content, kind="heartbeat", wall_time=None):
    event = event_pb2.Event(wall_time=wall_time or time.time())
    event.summary.value.add(tag=f"gpumond/{kind}").tensor.string_val.append(content)
    append(rank, frame(event.SerializeToString()))


def huge_record(rank):
    append_record(rank, b'{"region":"' + b"x" * (8 << 20) + b'"}')


def long_text(rank):
    append_record(rank, zlib.compress(b'{"region":"' + b"x" * 900_000 + b'"}'))


def inflating_record(rank):
    append_record(rank, zlib.compress(b'{"a":[' + b"0," * (8 << 20) + b"0]}"))


def deep_json(rank):
    append_record(rank, b'{"stand":' + b"[" * 200_000 + b"]" * 200_000 + b"}")


def wrong_numbers(rank):
    for fields in (b'"step":' + b"9" * 400, b'"quiet_s":NaN', b'"pace":{"step_ms":1e999}'):
        append_record(rank, b"{" + fields + b"}")
    append_record(rank, b"{}", wall_time=float("inf"))


def wrong_types(rank):
    for fields in (b'"step":"x"', b'"pace":[]', b'"pace":{"step_ms":1,"per_second":[[]]}'):
        append_record(rank, b"{" + fields + b"}")
    for steps in (
        b"5",
        b"[]",
        b'[0,"a",0,0,0]',
        b"[0,1,null,0,0]",
        b'{"a":1}',
        b"[0,9999,NaN,0,1]",
    ):
        append_record(rank, b'{"steps":' + steps + b"}", "point")


def many_values(rank):
    event = event_pb2.Event(wall_time=time.time())
    for _ in range(100_000):
        event.summary.value.add()
    append(rank, frame(event.SerializeToString()))


def false_frames(rank):
    """Each has a sound length, and so costs a checksum of half a megabyte."""
    append(rank, frame(bytes(500_000))[:12] * 87_000)


def false_lengths(rank):
    append(rank, struct.pack("<Q", 1) * 130_000)


def sparse_terabyte(rank):
    os.truncate(rank.file, 1 << 40)


def fifo(rank):
    path = rank.file
    path.unlink()
    os.mkfifo(path)


def link_to_a_device(rank):
    path = rank.file
    path.unlink()
    path.symlink_to("/dev/zero")


def looping_links(rank):
    (rank.directory.parent / "jobs").symlink_to("..")
    (rank.directory.parent / "rank1-cpu").symlink_to("rank1-cpu")
    (rank.directory.parent.parent / "loop").symlink_to(".")


def deep_directories(rank):
    rank.directory.parent.joinpath(*["jobs", "a"] * 100).mkdir(parents=True)


SPOILERS = (
    huge_record, long_text, inflating_record, deep_json, wrong_numbers, wrong_types, many_values,
    false_frames, false_lengths, sparse_terabyte, fifo, link_to_a_device, looping_links,
    deep_directories,
)  # fmt: skip
