import json

from tests.support.dynamo_script import answers_of
from tests.support.tools import CAPTURES

RECORDED = json.loads((CAPTURES / "other" / "dynamo_indexer.json").read_text())


async def test_answers_as_dynamo_does_except_where_it_is_wrong(router):
    ours = await answers_of(router)
    right = [note for note in RECORDED if not note.startswith("wrong: ")]
    assert {note: ours[note] for note in right} == {note: RECORDED[note] for note in right}

    corrected = {
        note.removeprefix("wrong: "): ours[note][1]
        for note in RECORDED
        if ours[note] != RECORDED[note]
    }
    hit = {"2": {"0": 4}}
    assert {note: answer["scores"] for note, answer in corrected.items()} == {
        "a stock salt, asked without it": {},
        "a stock salt, asked with it": hit,
        "one of two copies removed": hit,
        "a 32-byte hash": hit,
        "beside an unknown event": hit,
    }
