import datetime
import math

import pytest

from paceline.cluster.units import bytes_per_second, seconds, size
from paceline.errors import UsageError

TIMES = {
    0: [0, "0", "0ms", "-0"],
    5e-9: ["5ns"],
    250e-6: ["250us", "250\N{MICRO SIGN}s", "250 \N{GREEK SMALL LETTER MU}s", "0.25ms"],
    0.001: ["1e-3 s", "1E-3"],
    0.025: ["25ms", "25 ms", " 25\N{NO-BREAK SPACE}ms ", "25 MS", "25 milliseconds"],
    0.1: [0.1, "0.1", "0.1s", ".1 sec", "+100ms"],
    1: ["1,000 ms", "1_000ms", "1 000 ms", "1.000 s", "1.s"],
    120: [120, "2 min", "2 minutes"],
    3600: ["1h", "1 hour", "3,600.0 s"],
}
BANDWIDTHS = {
    None: ["unlimited", " Unlimited "],
    1: ["8 bit/s", "8bps", "1 B/s", "1 byte per second"],
    7000: ["56 kbit/s", "56kbps", "56 Kb/s", "7 kB/s", "7 KB/s"],
    12.5e6: [
        *["100 Mbit/s", "100mbit", "100 mbps", "100 Mbps", "100 MBit/s", "100 MBIT/S"],
        *["100 Mbits/sec", "100 megabits per second", "12.5 MB/s", "12.5 MBps", "12.5 mbyte/s"],
    ],
    125e6: ["1Gbps", "1 Gb/s", "1,000 Mbit/s", "1,000,000 kbit/s", "1e9 bit/s", "1 Gbit / s"],
    1.25e9: ["10GbE", "10 gbe", "10 GigE"],
    2**30: ["1 GiB/s", "8 Gibit/s", "1024 MiB/s"],
    1e12: ["1 TB/s"],
}


def rows(table):
    return [(value, expected) for expected, values in table.items() for value in values]


@pytest.mark.parametrize(("value", "expected"), rows(TIMES))
def test_times(value, expected):
    assert seconds(value, "--for") == expected


@pytest.mark.parametrize(("value", "expected"), rows(BANDWIDTHS))
def test_bandwidths(value, expected):
    assert bytes_per_second(value, "bandwidth") == expected


BAD_TIMES = {
    "not a time": ["", "ms", "nan", "inf", "unlimited", "1:30", "1min 30s", "10-20ms", "1.2.3"],
    "which is not a time": [[1], datetime.time(0, 1), "1.000,5 s"],
    "negative": [-1, "-5ms"],
    "finite": [math.inf, math.nan, "1e999", "1e308 h", 10**400],
    "point, as in 1.5": ["1,5", "1,5 s"],
    "point, as in 0.250": ["0,250 s"],
    "could be 1500 or 1.500": ["1,500 ms"],
    "not a number": ["1 5 s", "1,00,0"],
    "minutes (min) or milliseconds (ms)": ["2m"],
    "not one of the units": ["5 Mbit/s", "5 mss"],
}
BAD_BANDWIDTHS = {
    "bits or bytes": [100, 1e9, "100", "10G", "100 M/s", "100 mb/s", "100 MBPS", "1 Gib/s"],
    "a size, not a rate": ["100 MB", "1Gb", "1 GiB"],
    "not a unit of bandwidth": ["25ms", "1 Gbit/h", "1 Xbit/s"],
    "not a bandwidth": ["fast", "Gbit/s"],
    "nothing would ever arrive": ["0 Mbit/s"],
    "negative": ["-1 Gbps"],
    "finite": [math.inf, "1e308 TB/s"],
    "point, as in 2.5": ["2,5 Gbit/s"],
    "could be 2500 or 2.500": ["2,500 Mbit/s"],
}


@pytest.mark.parametrize(
    ("read", "example", "value", "reason"),
    [(seconds, '"25ms"', *row) for row in rows(BAD_TIMES)]
    + [(bytes_per_second, '"100 Mbit/s"', *row) for row in rows(BAD_BANDWIDTHS)],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_a_refusal_gives_the_place_the_value_the_reason_and_an_example(
    read, example, value, reason
):
    with pytest.raises(UsageError) as caught:
        read(value, "the place")
    for part in ("the place is", str(value), reason, example):
        assert part in str(caught.value)


def test_sizes_as_people_write_them():
    sizes = {
        None: ["unlimited"],
        16 * 2**30: ["16 GiB", "16G", "16g", "16Gi", "16384 MiB", "16 gibibytes"],
        16 * 10**9: ["16 GB", "16gb", "16Gb", "16,000 MB", "16 gigabytes"],
        1536: ["1.5k", "1536 B", "1536 bytes"],
    }
    for expected, texts in sizes.items():
        assert [size(text, "it") for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize("value", [16, "16", "0 GB", "-1G", "16 Gbit", "1 GB/s", "1e308 TB", True])
def test_a_wrong_size_is_refused(value):
    with pytest.raises(UsageError, match="16 GiB"):
        size(value, "it")
