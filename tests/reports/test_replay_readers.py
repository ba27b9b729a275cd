"""Tables as people save them, and snapshots that cannot be trusted."""

import contextlib
import gzip
import pickle
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide._replay import csv_reader, plain_pickle, snapshot_reader
from ebbtide._replay.allocations import BadInputError
from ebbtide._replay.figures import measure
from ebbtide._replay.files import parse_allocations
from ebbtide._replay.plain_pickle import load_plain

HEADER = "id,lower,upper,size\n"
CLEAN = HEADER + "a,0,5,1048576\né,2,1200,2500\nc,5,7,4200000\n"
CLEAN_HISTORY = [1048576, 1051076, 2500, 4202500, 2500, 0]


def history(data, device=None):
    data = data.encode() if isinstance(data, str) else data
    return parse_allocations(data, device).live_bytes().tolist()


def refusal(data, device=None):
    with pytest.raises(BadInputError) as caught:
        history(data, device)
    return str(caught.value)


SAVED_FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "header case": CLEAN.replace(HEADER, " ID, Lower ,UPPER,Size\n"),
    "title": 'Buffers by size, 3 May\n"rev 2\n,,,\n\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n \n"),
    "comments": "# made by hand\n# " + CLEAN + "# the end\n",
    "column order": "size,note,upper,lower\n1048576,x,5,0\n2500,,1200,2\n4200000,y,7,5",
    "quotes": HEADER + '"a\nb","0","5","1,048,576"\n"x,y", "2","1,200",2500,\nc,5,7,4200000\n',
    "decimals": HEADER + "a,0.0,5.0,1.048576E+06\nb,2,1200,2500.00\nc,5,7,4.2e+06\n",
    "continental": "id;lower;upper;size\na;0;5;1.048.576\nb;2;1 200;2.500,00\nc;5;7;4200000,0\n",
    "joined files": CLEAN.replace("c,", HEADER + "c,"),
    "total": CLEAN + "Total,7,1212,5251076\n",
    "never live": CLEAN + "d,3,3,99\n",
    "id reused": CLEAN.replace("c,", "a,"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_as_saved_gives_the_clean_result(form):
    assert history(SAVED_FORMS[form]) == CLEAN_HISTORY


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("x,0,5", "size is missing"),
        ("x,,5,1", "lower is missing"),
        ("x,0,5,-1", "size is '-1', which is not a whole number"),
        ("x,0,5.5,1", "upper is '5.5', which is not a whole number"),
        ("x,0,5,NaN", "size is 'NaN'"),
        ("x,0,5,\x1b[2J", r"size is '\x1b[2J'"),
        ("x,0,5,1.000", "could be thousands or a fraction"),
        ("x,0,5,4.19E+06", "may have been rounded"),
        ("x,0,5,1,024", "it has 5 fields, and the header has 4"),
        ("x,5,0,1", "upper (0) is before lower (5)"),
        (f"x,0,5,{1 << 41}", "the limit is 1,099,511,627,776"),
        ("x,0,5," + "9" * 5000, "not a whole number"),
        ("a,0,5,1048576", "'a' is already live from line 3"),
        ('"x,0,5,1\ny",0,5,1', "a quote is left open"),
        ("x" * 70_000, "longer than 65,536 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_row_is_named_by_its_line(row, cause):
    message = refusal(f"title\r\n{CLEAN}\n{row}\nz,0,1,1\n")
    assert message.startswith("line 7")
    assert cause in message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "the file is empty"),
        (HEADER, "no rows follow"),
        ("id,lower,upper,bytes\n0,0,1,1\n", "line 1: the header has no column named size"),
        ("id,lower,upper,size,size\n", "two columns are named size"),
        ("0,0,1,1\n", "a table with the header id,lower,upper,size"),
        (HEADER + "\n" * csv_reader.MAX_LINES, "more than 4,000,000 lines"),
        (gzip.compress(CLEAN.encode()), "unpack it first"),
    ],
    ids=range(7),
)
def test_what_is_not_a_table_is_refused(data, cause):
    assert cause in refusal(data)


def event(action, addr, size):
    return {"action": action, "addr": addr, "size": size, "stream": 0, "frames": []}


def block(address, requested, state="active_allocated"):
    return {"address": address, "size": 512, "requested_size": requested, "state": state}


# Recording began when the blocks at 0 and 512 were already live.
SNAPSHOT = {
    "segments": [
        {"device": 1, "address": 0, "total_size": 2048, "segment_pool_id": (0, 0),
         "blocks": [block(0, 1), block(512, 20, "inactive"), block(1024, 300)]},
    ],
    "device_traces": [
        [event("alloc", 0, 7)],
        [event("segment_alloc", 4096, 8192), event("alloc", 4096, 4000),
         event("free_requested", 4096, 4000), event("alloc", 1024, 300),
         event("free_completed", 4096, 4000), event("free_completed", 512, 20),
         event("segment_free", 4096, 8192), {"action": "oom", "device_free": 0}],
    ],
}  # fmt: skip


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_snapshot_includes_what_was_live_before_recording(protocol):
    allocations = parse_allocations(pickle.dumps(SNAPSHOT, protocol))
    assert allocations.live_bytes().tolist() == [1, 21, 4021, 4321, 321, 301]
    assert allocations.recorded_peak == 2048 + 8192


def test_a_snapshot_without_history_gives_its_segments():
    assert history(pickle.dumps(SNAPSHOT["segments"])) == [1, 301]


def test_a_device_can_be_chosen():
    assert history(pickle.dumps(SNAPSHOT), device=0) == [7]
    assert "give --device one of 0, 1" in refusal(pickle.dumps(SNAPSHOT), device=2)


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        ({"weights": []}, "not a memory snapshot"),
        ({"segments": [], "device_traces": [[]]}, "the snapshot is empty"),
        ({"device_traces": "many"}, "device_traces must be a list"),
        ({"device_traces": [[event("alloc", 0, 1), 5]]}, "event 1: it must be a dict"),
        ({"device_traces": [[event("alloc", 0, -1)]]}, "event 0: size must be a whole number"),
        ({"device_traces": [[event("alloc", [], 1)]]}, "event 0: addr must be a whole number"),
        ({"segments": [{"address": 0, "blocks": [{}]}]}, "segment 0, block 0: size must"),
    ],
)
def test_a_malformed_snapshot_is_refused_by_place(snapshot, cause):
    assert cause in refusal(pickle.dumps(snapshot))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_no_class_is_ever_loaded(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "proof"), "w")

    message = refusal(pickle.dumps({"segments": [Payload()]}, protocol))
    assert protocol < 2 or "a class or a function, which is never loaded" in message
    assert not list(tmp_path.iterdir())


def doubled_tuple(levels):
    return b")\x94" + b"".join(b"h" + bytes([level]) + b"\x86\x94" for level in range(levels))


SHARED_SEGMENT = {"address": 0, "blocks": [block(0, 1)] * 3000}
BOMBS = {
    "memo index": (b"]r" + struct.pack("<I", 1 << 31) + b"N" * 20 + b".", "damaged"),
    "text length": (b"X\xff\xff\xff\xffabc.", "cut short"),
    "bytes length": (b"\x8e" + struct.pack("<Q", 1 << 40) + b".", "instruction 0x8e"),
    "wide integer": (b"\x8b\xff\xff\xff\x7f.", "instruction 0x8b"),
    "extension": (b"\x82\x01.", "instruction 0x82"),
    "persistent id": (b"NQ.", "instruction 0x51"),
    "key of 2**200 leaves": (b"}" + doubled_tuple(200) + b"Ns.", "a key that is not text"),
    "deep key": (b"})" + b"\x85" * 200_000 + b"Ns.", "a key that is not text"),
    "deep list": (b"]" * 90_000 + b"a" * 89_999 + b".", "segment 0: it must be a dict"),
    "endless stack": (b"}" * 1_000_000, "more than 100,000 open items"),
    "shared blocks": (pickle.dumps([SHARED_SEGMENT] * 3000)[2:], "more than 4,000,000 blocks"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_pickle_bomb_is_refused(bomb):
    data, cause = BOMBS[bomb]
    assert cause in refusal(b"\x80\x04" + data)


@pytest.mark.parametrize(
    ("module", "limit", "data", "what"),
    [
        (snapshot_reader, "MAX_EVENTS", pickle.dumps(SNAPSHOT), "events"),
        (plain_pickle, "MAX_CONTAINERS", b"\x80\x04]" + b"]a" * 10_000 + b".", "objects"),
    ],
    ids=["events", "objects"],
)
def test_each_limit_is_enforced(monkeypatch, module, limit, data, what):
    monkeypatch.setattr(module, limit, 2)
    assert f"more than 2 {what}" in refusal(data)


def test_a_snapshot_cut_anywhere_is_refused():
    data = pickle.dumps(SNAPSHOT)
    assert all("cut short" in refusal(data[:length]) for length in range(1, len(data)))


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(1 << 70), 1 << 70) | st.floats(0, 1) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_pickle_loads_it(value, protocol):
    assert load_plain(pickle.dumps([value, value], protocol)) == [value, value]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at, source = rng.randrange(len(data)), rng.randrange(len(data))
        pieces = [rng.randbytes(1), data[source : source + rng.randint(1, 12)], b"\0", b""]
        data[at : at + rng.randint(0, 2)] = rng.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("rounds", [4000, pytest.param(500_000, marks=pytest.mark.long)])
def test_a_damaged_file_is_read_or_refused(rounds):
    rng = random.Random(rounds)
    tables = [form.encode() if isinstance(form, str) else form for form in SAVED_FORMS.values()]
    snapshots = [pickle.dumps(SNAPSHOT, protocol) for protocol in (2, 4)]
    read = 0
    for _ in range(rounds):
        with contextlib.suppress(BadInputError):
            data = mutated(rng, rng.choice(rng.choice([tables, snapshots])))
            figures = measure(parse_allocations(data))
            assert 0 <= figures.peak_live_bytes <= figures.peak_physical_bytes
            read += 1
    assert rounds // 20 < read < rounds
