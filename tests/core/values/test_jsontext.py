import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import ValueDecoder

_halves = st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "a", '"', "\n"])).map("".join)


def test_a_lone_surrogate_is_replaced_and_a_pair_is_joined():
    assert jsontext.well_formed("a\ud83d") == "a\ufffd"
    assert jsontext.well_formed("\ude00\ud83da\ud83d\ud83d\ude00é") == "\ufffd\ufffda\ufffd😀é"


@given(_halves)
def test_lone_surrogates_are_read_and_written_as_the_replacement_character(text):
    expected = {jsontext.well_formed(text): [jsontext.well_formed(text)]}
    sent = json.dumps({text: [text]}).encode()
    assert jsontext.loads(sent) == expected
    assert ValueDecoder(dict[str, list[str]]).read(sent, "It") == expected
    assert json.loads(jsontext.dumps({text: (text,)})) == expected


def test_a_lone_surrogate_in_a_model_is_written():
    class Note(BaseModel):
        text: str

    assert jsontext.dumps([Note.model_construct(text="\ud83d"), 1]).decode() == '[{"text":"\ufffd"},1]'


def test_an_escaped_backslash_is_left_alone():
    assert jsontext.loads(rb'["\\ud83d", "\\\uD83D", "\\ud83d\ude00"]') == [
        "\\ud83d",
        "\\\ufffd",
        "\\ud83d\ufffd",
    ]


@pytest.mark.parametrize("text", [rb'["\ud83d"', b'["\\ud83d\xff"]', rb'"\ud83d\udc"'])
def test_other_faults_are_still_refused(text):
    with pytest.raises(Problem, match="not valid"):
        jsontext.loads(text)


def test_signed_text_is_never_changed():
    assert jsontext.object_in(rb'{"sub":"a\ud83d"}', exact=True) is None
