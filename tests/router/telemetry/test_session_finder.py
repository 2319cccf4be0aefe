from indexer.kernel.packed import pack_tokens
from indexer.keys.prompt import Prompt
from router.telemetry.sessions import SessionFinder

SYSTEM = list(range(1000))


def prompt(*parts):
    return Prompt(pack_tokens([token for part in (SYSTEM, *parts) for token in part]))


def test_a_prompt_that_extends_another_is_its_next_turn():
    finder = SessionFinder()
    first, _ = finder.place(prompt([1] * 200, [9] * 5), 0, 2)
    other, _ = finder.place(prompt([2] * 200), 3, 4)
    assert other != first
    assert finder.place(prompt([1] * 300), 5, 6) == (first, 3)
    assert finder.place(prompt([1] * 400), 10, 11) == (first, 4)


def test_a_request_that_did_not_wait_for_the_reply_is_no_next_turn():
    finder = SessionFinder()
    first, _ = finder.place(prompt([1] * 200), 0, 2)
    sibling, pause = finder.place(prompt([1] * 300), 1, 3)
    assert (sibling != first, pause) == (True, 0)
