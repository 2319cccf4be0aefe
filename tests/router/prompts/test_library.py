"""Which texts are tokenized on the event loop, which in a thread, and which not at all."""

import asyncio
import json

import pytest

from router.engines.known import USUAL_RULES
from router.engines.text import PromptText
from router.prompts.library import TokenizerLibrary
from tests.support.tokenizer import TEMPLATE, write_letter_tokenizer


@pytest.fixture
async def load(tmp_path):
    library = TokenizerLibrary(1 << 20)

    async def load(template=TEMPLATE):
        slot = library.slot(write_letter_tokenizer(tmp_path, template))
        await slot.loading
        return slot

    yield load
    library.close()


def chat(*texts):
    return {"messages": [{"role": "user", "content": text} for text in texts]}


def encode(slot, body):
    return slot.encode(PromptText(body, len(json.dumps(body))), USUAL_RULES, 30)


async def is_done_on_the_loop(slot, body):
    encoding = asyncio.create_task(encode(slot, body))
    await asyncio.sleep(0)
    is_done = encoding.done()
    assert await encoding
    return is_done


async def test_new_text_is_measured_in_bytes(load):
    slot = await load()
    for text, is_short in (("a" * 20_000, True), ("港" * 20_000, False)):
        await encode(slot, {"prompt": text})
        assert await is_done_on_the_loop(slot, {"prompt": text}) == is_short


@pytest.mark.parametrize("cheap", [{"prompt": "a" * 25_000}, chat("a" * 25_000)])
async def test_a_text_that_renders_quickly_vouches_for_no_chat_of_many_messages(load, cheap):
    slot = await load()
    await encode(slot, cheap)
    assert await is_done_on_the_loop(slot, cheap)
    assert not await is_done_on_the_loop(slot, chat(*"a" * 700))


async def test_a_text_that_outgrows_its_body_is_not_tokenized(load):
    slot = await load("{{ messages[0].content * 5000 }}")
    assert await encode(slot, chat("a"))
    assert await encode(slot, chat("a" * 1000)) is None
