"""Our own parsers give an answer or their own error. Streams, logs and tag patterns are fuzzed beside their tests."""

import contextlib
import json
import math

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seatrial.planning.suites.discovery import Registration, RegistrationError, read_registrations
from seatrial.serving.client.api import Refused, assemble, in_common

LITERALS = [
    *("1", "-1", "2.5", "1e999", "1j", "True", "None", "...", "9" * 400, "x", "f()", "1 + 1", "*a", "**k"),
    *("'s'", "''", "b's'", "f'{x}'", "'\\ud800'", "['a']", "[1]", "('a',)", "{[]: 1}", "{[]}", "-'s'"),
]
KEYS = ["", "est_time=", "suite=", "nightly=", "labels=", "disabled=", "stage=", "runner_config=", "other="]
ARGUMENTS = st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(LITERALS)).map("".join), max_size=3)
STARTS = st.sampled_from([[], ["1"], ["1", "'s'"], ["est_time=1"], ["suite='s'"]])
PAYLOADS = st.recursive(
    st.none() | st.integers() | st.text("ab", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["choices", "delta", "index", "content", "tool_calls", "object"]), inner)
    ),
    max_leaves=10,
)


@settings(max_examples=600)
@example(["1"], ["'\\ud800'"], b"")
@given(STARTS, ARGUMENTS, st.just(b"") | st.binary(max_size=4))
def test_any_registration_is_read_whole_or_refused_with_its_line(start, arguments, damage):
    source = f"\nregister_amd_ci({', '.join(start + arguments)})\n".encode() + damage
    try:
        found = read_registrations(source, "test_a.py", None)
    except RegistrationError as error:
        assert error.line >= 1
    else:
        assert len(found) == 1 and 0 <= found[0].est_time < math.inf
        assert msgspec.json.decode(msgspec.json.encode(found), type=list[Registration]) == found


@given(st.integers(0, 10**6), st.text(min_size=1).filter(str.strip), st.lists(st.text(min_size=1)), st.booleans())
def test_a_registration_reads_back_as_it_was_written(seconds, suite, labels, nightly):
    source = f"register_rocm_ci({seconds}, suite={suite!r}, labels={labels!r}, nightly={nightly})"
    (found,) = read_registrations(source.encode(), "test_a.py", None)
    assert (found.est_time, found.suite, found.labels, found.nightly) == (seconds, suite, labels, nightly)


@settings(max_examples=300)
@given(st.lists(PAYLOADS, max_size=3))
def test_any_events_are_put_together_or_refused(chunks):
    with contextlib.suppress(Refused):
        whole = assemble("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())
        assert isinstance(in_common(whole)["text"], str)
