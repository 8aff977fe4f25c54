import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octad import Format, Scheme


@pytest.mark.parametrize(
    ("spelling", "element", "bits", "block"),
    [
        ("e4m3:1x128", "e4m3", 8, (1, 128)),
        ("e4m3:128x128", "e4m3", 8, (128, 128)),
        ("int8:row", "int8", 8, (1, -1)),
        ("e4m3fnuz:tensor", "e4m3fnuz", 8, (-1, -1)),
        ("uint3:1048576x1048576:e8m0", "uint3", 3, (2**20, 2**20)),
        ("mxfp4", "e2m1", 4, (1, 32)),
        ("nvfp4", "e2m1", 4, (1, 16)),
    ],
)
def test_format_has_its_parts_and_spelling(spelling, element, bits, block):
    format = Format(spelling)
    assert (format.element, format.bits, format.block, str(format)) == (element, bits, block, spelling)


def test_formats_are_values():
    format = Format("E4M3:1x32:e8m0")
    assert format == Format("mxfp8") == Format(format) == pickle.loads(pickle.dumps(format)) == "mxfp8"
    assert format != Format("e4m3:1x32")
    assert {format: 1}["mxfp8"] == 1


@given(st.text(st.characters(), max_size=80) | st.from_regex(r"(e4m3|int4|e5m2)(:-?\d{0,9}x\d{0,3})?(:e8m0)?"))
def test_any_text_is_a_format_or_is_refused(text):
    try:
        outcome = Format(text)
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, Format):
        assert Format(str(outcome)) == outcome
    else:
        assert outcome.startswith("format: expected ")


@pytest.mark.parametrize("text", ["", "e4m3", "e4m3:0x128", "e4m3:1x128\0", "e4m3:1x128:fp16", "\ud800"])
def test_bad_spelling_is_refused(text):
    with pytest.raises(ValueError, match=r"^format: expected .*, got '"):
        Format(text)


def test_scheme_by_name_or_by_formats():
    scheme = Scheme("fp8-block")
    assert (scheme.weights, scheme.activations) == (Format("e4m3:128x128"), Format("e4m3:1x128"))
    assert scheme == Scheme(weights="e4m3:128x128", activations=Format("e4m3:1x128")) == Scheme(scheme)
    assert len({scheme, Scheme("fp8-block"), Scheme("e4m3:128x128", None)}) == 2
