"""Grammars as the step loop sees them, with the real helper process."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from tests.harness.server import is_running, wait_until
from tests.harness.structure import (
    EOS,
    PAD,
    ROWS,
    SLOW_EBNF,
    Writer,
    constraint_for,
    small_tokenizer,
)
from trunkline.protocol.constraints import Constraint
from trunkline.workers.grammar import batch, lark
from trunkline.workers.grammar.sandbox import CompileSandbox

DIGITS = constraint_for("regex", "12345")
SLOW = constraint_for("ebnf", SLOW_EBNF)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    small_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def writer(folder):
    writer = Writer(folder, grammar_cache_mb=1)
    yield writer
    writer.grammars.close()


@pytest.fixture
def sandbox(monkeypatch):
    """The grammars that have gone to the helper."""
    tried, check = [], CompileSandbox.check
    monkeypatch.setattr(
        CompileSandbox, "check", lambda self, *asked: (tried.append(asked[1]), check(self, *asked))
    )
    return tried


def next_texts(writer, row):
    return {writer.text([token]) for token in np.flatnonzero(writer.allowed([row])[0])}


def advance(writer, row, text):
    writer.grammars.advance(np.array([row]), np.array(writer.tokens(text)))


def test_state_follows_its_key_through_a_preemption(writer):
    writer.start([writer.job(DIGITS)] * 2)
    assert next_texts(writer, 0) == {"1", "12"}
    advance(writer, 0, "1")
    writer.grammars.bind(1, 0, 0)  # takes the row while the last token is still unread
    writer.grammars.bind(0, 5, 1)
    assert next_texts(writer, 0) == {"1", "12"} and next_texts(writer, 5) == {"2"}
    advance(writer, 5, "2")
    writer.grammars.bind(0, 5, 2)
    assert next_texts(writer, 5) == {"3"}
    writer.grammars.bind(0, 4, 0)  # both were drafts
    assert next_texts(writer, 4) == {"1", "12"}


def test_a_resumed_job_replays_its_tokens(writer):
    writer.start([writer.job(DIGITS, writer.tokens("1234"))])
    assert next_texts(writer, 0) == {"5"}
    writer.grammars.request(9, writer.job(DIGITS, writer.tokens("13")))
    assert "do not obey" in writer.settle(1)[9] and not writer.grammars.pending


def test_a_budget_still_holds_after_a_draft_is_taken_back(writer):
    thought = {"type": "any_text", "excludes": ["</t>"], "max_tokens": 1}
    tag = {"type": "tag", "begin": "", "content": thought, "end": "</t>"}
    writer.start(
        [writer.job(Constraint(json.dumps({"type": "structural_tag", "format": tag})))] * 2
    )
    for text in "a</":
        writer.allowed([0, 1])
        if text == "<":
            advance(writer, 1, text)
            writer.allowed([1])
            writer.grammars.retract(np.array([1]), np.array([1]))
        advance(writer, 0, text)
        advance(writer, 1, text)
        assert next_texts(writer, 1) == next_texts(writer, 0)
    assert next_texts(writer, 1) == {"t"}


def test_a_token_that_does_not_fit_empties_only_its_own_mask(writer):
    writer.start([writer.job(DIGITS)] * 2)
    writer.grammars.advance(np.array([0, 1]), np.array(writer.tokens("91")))
    assert writer.allowed([0, 1]).sum(axis=1).tolist() == [0, 1]


def test_stop_ids_and_special_tokens_never_come_inside_a_string(writer):
    text, [letter] = constraint_for("json_schema", {"type": "string"}), writer.tokens("a")
    pad, stops = writer.tokenizer.token_to_id(PAD), (writer.eos, letter)
    asked = Constraint(special_ids=(pad,), lark=text.lark)
    writer.start([writer.job(each, writer.tokens('"'), stops) for each in (text, asked)])
    plain, with_pad = writer.allowed([0, 1])
    assert not plain[[*stops, pad, writer.size - 1]].any() and plain[writer.tokens("b")]
    assert np.flatnonzero(plain != with_pad).tolist() == [pad]
    advance(writer, 0, '"')
    assert set(np.flatnonzero(writer.allowed([0])[0])) == set(stops)


def test_no_bytes_of_a_surrogate(writer):
    [lead, last_fine, _], [_, surrogate] = writer.tokens("\ud7ff"), writer.tokens("\xa0")
    for asked in (("regex", "[^a]"), ("ebnf", "root ::= [^a]")):
        writer.start([writer.job(constraint_for(*asked), [lead])])
        [allowed] = writer.allowed([0])
        assert allowed[last_fine] and not allowed[surrogate]


def test_rows_get_the_same_masks_together_and_one_by_one(writer, monkeypatch):
    jobs = [writer.job(DIGITS, writer.tokens("1234"[: row % 4])) for row in range(ROWS)]
    rows = np.random.default_rng(0).permutation(ROWS)
    tokens = np.array(writer.tokens("1234"))[rows % 4]
    masks = []
    for seconds in (60.0, 0.0):  # together, and then one by one
        monkeypatch.setattr(batch, "_SLOW_SECONDS", seconds)
        writer.start(jobs)
        writer.allowed(rows)
        writer.grammars.advance(rows, tokens)
        masks.append(writer.allowed(rows))
    assert (masks[0] == masks[1]).all()
    assert masks[0].argmax(axis=1).tolist() == np.array(writer.tokens("2345"))[rows % 4].tolist()


def test_timing_quick_rows_ends_though_it_makes_each_step_slow(writer, monkeypatch):
    writer.start([writer.job(DIGITS)])
    timed, fill = [], batch.Batch._fill_alone
    monkeypatch.setattr(batch.Batch, "_fill_alone", lambda *given: timed.append(fill(*given)))
    monkeypatch.setattr(batch, "_SLOW_SECONDS", 0.0)
    monkeypatch.setattr(batch, "_ALLOWED_SECONDS", 60.0)
    monkeypatch.setattr(writer.grammars._batch, "_timed_until", 0)
    for _ in range(batch._TIMED_STEPS + 2):
        writer.allowed([0])
    assert len(timed) == batch._TIMED_STEPS


def test_a_row_with_slow_masks_is_ended_and_its_neighbour_is_not(writer, monkeypatch):
    ambiguous = constraint_for("ebnf", 'root ::= "x"{30} many\nmany ::= many many | [a-w]')
    other = replace(writer.job(DIGITS), tenant="other")
    writer.start([writer.job(ambiguous, writer.tokens("x" * 30 + "a" * 60)), other])
    monkeypatch.setattr(batch, "_SLOW_SECONDS", 1e-4)
    monkeypatch.setattr(batch, "_ALLOWED_SECONDS", 1e-3)
    monkeypatch.setattr(batch, "_MAX_DEBT_SECONDS", 0.05)
    for _ in range(500):
        slow, quick = writer.allowed([0, 1])
        if not slow.any():
            break
        advance(writer, 0, "a")
    assert not slow.any() and quick.any()
    assert "too slow" in writer.grammars.failure(0) and not writer.grammars.failure(1)


def test_a_grammar_compiles_once_while_the_cache_has_room(writer, sandbox):
    first = constraint_for("ebnf", 'root ::= "once"')
    writer.start([writer.job(first)] * 8)
    writer.start([writer.job(first)])
    assert sandbox == [first.grammar]
    writer.start(
        [writer.job(constraint_for("ebnf", 'root ::= "a"' + " " * 2**19 + " " * k)) for k in (0, 1)]
    )
    for key in range(7, -1, -1):
        writer.grammars.drop(key)
    writer.start([writer.job(first)])
    assert sandbox.count(first.grammar) == 2


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("ebnf", "root ::= missing", 'Rule "missing" is not defined'),
        ("ebnf", "\0", "does not compile"),
        ("structural_tag", {"format": {"type": "banana"}}, "banana"),
    ],
)
def test_a_grammar_that_does_not_compile_is_refused(writer, kind, value, words):
    writer.grammars.request(9, writer.job(constraint_for(kind, value)))
    assert words in writer.settle(1)[9]


def test_a_dropped_request_is_never_reported(writer):
    constraint = constraint_for("regex", "dropped")
    for key in (8, 9):
        writer.grammars.request(key, writer.job(constraint))
    writer.grammars.drop(8)
    assert writer.settle(1) == {9: None} and not writer.grammars.pending
    writer.grammars.drop(9)


def test_the_helper_is_replaced_and_dies_with_its_worker(folder):
    script = (
        "import sys; from trunkline.workers.grammar.sandbox import CompileSandbox\n"
        "sandbox = CompileSandbox(sys.argv[1], 300, 1, 600)\n"
        "for line in sys.stdin: sandbox.check(b't', line); print('passed', flush=True)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    root = Path(__file__).parents[3]
    with subprocess.Popen([sys.executable, "-c", script, folder], cwd=root, **pipes) as worker:
        try:
            print(constraint_for("ebnf", 'root ::= "a"').grammar, file=worker.stdin)
            assert worker.stdout.readline() == "passed\n"
            [first] = psutil.Process(worker.pid).children()
            first.kill()
            wait_until(lambda: not is_running(first.pid))
            print(SLOW.grammar, file=worker.stdin)
            wait_until(lambda: len(psutil.Process(worker.pid).children(recursive=True)) == 2)
            family = psutil.Process(worker.pid).children(recursive=True)
        finally:
            worker.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in family))


def walk(writer, row, text):
    for letter in text:
        advance(writer, row, letter)
        writer.allowed([row])


def retract(writer, row, count):
    writer.grammars.retract(np.array([row]), np.array([count]))


def test_a_mask_after_a_retraction_is_not_the_drafts(writer):
    either = Constraint(lark=('start: "a" X "!" | "b" X "?"\nX: /x+/',))
    writer.start([writer.job(either)])
    walk(writer, 0, "ax")
    retract(writer, 0, 2)
    writer.grammars._states[0].cursor.read(writer.tokens("b")[0])  # with no mask in between
    advance(writer, 0, "x")
    assert next_texts(writer, 0) == {"x", "?"}


def test_a_drafted_stop_can_be_taken_back(writer):
    writer.start([writer.job(constraint_for("regex", "ab?"), writer.tokens("a"))])
    writer.grammars.advance(np.array([0]), np.array([writer.eos]))
    assert next_texts(writer, 0) == {EOS}
    retract(writer, 0, 1)
    assert next_texts(writer, 0) == {"b", EOS}


def test_an_answer_may_follow_either_of_two_grammars(writer):
    both = Constraint(constraint_for("ebnf", 'root ::= "abx"').grammar, lark=('start: "aby"',))
    writer.start([writer.job(both), writer.job(both, writer.tokens("abx"))])
    walk(writer, 0, "aby")
    assert next_texts(writer, 0) == next_texts(writer, 1) == {EOS}
    retract(writer, 0, 1)
    assert next_texts(writer, 0) == {"x", "y"}


@pytest.mark.parametrize("timed_until", [0, 10**9])
def test_a_lexer_that_has_filled_up_is_replaced(writer, monkeypatch, timed_until):
    monkeypatch.setattr(lark, "MAX_LEXER_STATES", 1000)
    text = constraint_for("json_schema", {"minLength": 1 + bool(timed_until), "maxLength": 300})
    writer.start([writer.job(text, writer.tokens('"'))] * 2)
    monkeypatch.setattr(writer.grammars._batch, "_timed_until", timed_until)
    first = writer.grammars._states[0].cursor.tracks[0].origin
    for _ in range(300):
        assert writer.allowed([0, 1])[:, writer.tokens("a")].all()
        writer.grammars.advance(np.array([0, 1]), np.array(writer.tokens("aa")))
    assert next_texts(writer, 0) == {'"'}
    assert writer.grammars._states[0].cursor.tracks[0].origin is not first


def test_a_grammar_beyond_the_lexers_limits_says_so(writer, monkeypatch):
    monkeypatch.setattr(lark, "MAX_LEXER_STATES", 200)
    writer.start([writer.job(constraint_for("regex", "b{400}")), writer.job(DIGITS)])
    walk(writer, 0, "b" * 300)
    assert writer.allowed([0, 1]).any(axis=1).tolist() == [False, True]
    assert "too complex" in writer.grammars.failure(0)


@pytest.mark.parametrize("links", [3000, 40_000])
def test_a_deep_grammar_compiles_or_is_refused_and_ends_no_process(writer, links):
    rules = "".join(f'r{k}:("a" r{k + 1})?\n' for k in range(links))
    writer.grammars.request(9, writer.job(Constraint(lark=(f'start: r0\n{rules}r{links}: "b"',))))
    error = writer.settle(1)[9]
    assert error is None if links < 5000 else "grammar" in error
    writer.grammars.drop(9)


def test_one_keys_compiles_delay_no_other_and_end_when_it_leaves(writer, monkeypatch):
    started, gate = [], threading.Event()

    def check(_self, _kind, source):
        if "hog" in source:
            started.append(source)
            gate.wait()

    monkeypatch.setattr(CompileSandbox, "check", check)
    try:
        for key in range(100, 160):
            hog = constraint_for("ebnf", f'root ::= "hog{key}"')
            writer.grammars.request(key, replace(writer.job(hog), tenant="a"))
        small = [("a", "regex", "own"), ("b", "regex", "other"), ("b", "ebnf", 'root ::= "b"')]
        for key, (tenant, *asked) in enumerate(small, 200):
            writer.grammars.request(key, replace(writer.job(constraint_for(*asked)), tenant=tenant))
        assert writer.settle(3) == {200: None, 201: None, 202: None}
        for key in (*range(100, 160), 200, 201, 202):
            writer.grammars.drop(key)
    finally:
        gate.set()
    last = constraint_for("ebnf", 'root ::= "last"')
    writer.grammars.request(9, replace(writer.job(last), tenant="a"))
    assert writer.settle(1) == {9: None} and len(started) <= 4
    writer.grammars.drop(9)
