"""The defaults that a run stores for watching: its window, its score, and a second context where one is needed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxstream.config import AHA_SCORE, DEFAULT_WINDOW, Fitted, Usage
from jaxstream.convert import convert
from jaxstream.data.example import StreamTurn
from jaxstream.errors import UserError
from jaxstream.evaluation.calibration import Scored, fit_score_weights
from jaxstream.inference.loading import LoadedModel
from jaxstream.inference.session import Session
from jaxstream.inference.settings import WatchSettings
from jaxstream.train import train
from jaxstream.training import supervised
from jaxstream.training.job import prepare, usage_of
from jaxstream.weights.load import open_model
from tests.small_runs import SYSTEM, config
from tests.test_session import FRAMES, HEADS, QUERY, TALKATIVE, tiny_source, watched

PLAIN_SCORE = {"alpha": 0, "beta": 1, "epsilon": 0, "tau": 0.3}


def score_weights(usage):
    return usage.model_dump(include=set(AHA_SCORE))


@pytest.fixture(scope="module")
def job(small, tmp_path_factory):
    return prepare(config(small), tmp_path_factory.mktemp("demo"))


def continuing(job, **usage):
    return replace(job, source=replace(job.source, usage=Usage(heads=tuple(HEADS), **usage)))


def test_the_window_is_the_context_that_every_head_was_trained_for(job):
    tokens = job.template.frame_length()
    assert usage_of(job, set(HEADS)).window == 6 * tokens  # the longest videos have six frames
    short = [x for x in job.corpus.train if "relevance" not in x.labels or x.clip.count <= 4]
    assert usage_of(replace(job, corpus=replace(job.corpus, train=short)), set(HEADS)).window == 4 * tokens
    # One long example among many does not teach its length.
    rare = [x for x in job.corpus.train if x.clip.count == 4] * 5 + [job.corpus.train[2]]
    assert rare[-1].clip.count == 6
    assert usage_of(replace(job, corpus=replace(job.corpus, train=rare)), {"relevance"}).window == 4 * tokens
    endless = [replace(x, turns=(x.turns[0], StreamTurn(5000))) for x in job.corpus.train]
    assert usage_of(replace(job, corpus=replace(job.corpus, train=endless)), set(HEADS)).window == DEFAULT_WINDOW


def test_a_head_that_is_not_trained_again_keeps_its_window(job):
    assert usage_of(continuing(job, window=2), {"informative"}).window == 2
    assert usage_of(continuing(job, window=2), set(HEADS)).window == usage_of(job, set(HEADS)).window


def test_new_weights_inherit_no_calibration(job):
    fitted = (Fitted(settings=("threshold", "smoothing"), videos={}),)
    usage = usage_of(continuing(job, threshold=0.14, smoothing=4, fitted=fitted, **AHA_SCORE), set(HEADS))
    assert (score_weights(usage), usage.threshold, usage.smoothing, usage.fitted) == (PLAIN_SCORE, 0.5, 0, ())
    assert usage_of(job, {"informative"}).alpha == 1


def load(usage, **settings):
    source = tiny_source()
    source = replace(source, usage=source.usage.model_copy(update=usage))
    return LoadedModel.load(source, WatchSettings(max_reply_tokens=6, **settings))


def scores(moments, head):
    return [moment.scores[head] for moment in moments]


def test_watching_uses_the_models_window_and_a_longer_query_still_fits():
    query = [(0, QUERY * 10)]
    own, given, wide = (
        scores(watched(load({"window": 16}, replies=False, window=window), messages=query), "relevance")
        for window in (None, 16, 64)
    )
    assert own == given and own[:4] == pytest.approx(wide[:4], abs=1e-5) and own != pytest.approx(wide, abs=1e-3)
    with pytest.raises(UserError, match=r"the message takes \d+ tokens, and the KV cache holds 16"):
        Session(load({"window": 16}), QUERY).say(QUERY * 10, 3)


@pytest.mark.parametrize("chunk", [1, 7])
def test_heads_that_never_saw_a_reply_read_a_context_without_any(chunk):
    messages = [(0, QUERY), (9.5, "red")]
    silent = {"silent_heads": ("relevance", "uncertainty"), "silent_window": 24}
    both = watched(load(TALKATIVE | silent | {"window": 48}), messages=messages, chunk=chunk)
    speaking = watched(load(TALKATIVE | {"window": 48}), messages=messages)
    quiet = watched(load({"window": 24}, replies=False), messages=messages)
    assert [m.reply and m.reply.tokens for m in both] == [m.reply and m.reply.tokens for m in speaking]
    assert scores(both, "informative") == pytest.approx(scores(speaking, "informative"), abs=1e-4)
    for head in ("relevance", "uncertainty", "score"):
        assert scores(both, head) == pytest.approx(scores(quiet, head), abs=1e-4)
        assert scores(both, head) != pytest.approx(scores(speaking, head), abs=1e-2)


def test_a_live_session_has_the_second_context_too():
    model = load(TALKATIVE | {"silent_heads": ("relevance",), "silent_window": 24, "window": 48})
    session = Session(model, QUERY)
    session.compile()
    live = [session.push(frame)[0] for frame in FRAMES[:20]]
    assert scores(live, "relevance") == pytest.approx(scores(watched(model, FRAMES[:20]), "relevance"), abs=1e-4)


def validation(videos, seed, signal=0.0, in_negatives=0):
    """Relevance follows the labels weakly, informative by `signal`, and uncertainty not at all."""
    random, examples = np.random.default_rng(seed), []
    for video in range(videos):
        marks = 1.0 * random.permutation(np.arange(24) < 6)
        heads = dict(zip(HEADS, random.random((3, 24)), strict=True))
        lifted = {"relevance": heads["relevance"] + 0.3 * marks, "informative": heads["informative"] + signal * marks}
        examples.append(Scored(str(video), heads | lifted, marks))
        examples += [Scored(str(video), heads | {"informative": np.full(24, 9.0)}, np.zeros(24))] * in_negatives
    return examples


def test_score_weights_are_fitted_only_where_they_surely_help():
    assert fit_score_weights(validation(20, 0, signal=1))["alpha"] > 0
    assert fit_score_weights(validation(7, 0, signal=1)) is None
    assert fit_score_weights(validation(20, 0, signal=1, in_negatives=1)) is None
    assert sum(fit_score_weights(validation(12, seed)) is not None for seed in range(40)) <= 2


def test_a_checkpoint_has_the_score_of_its_own_validation(small, tmp_path, monkeypatch):
    found = iter([AHA_SCORE | {"alpha": 5}, None])
    monkeypatch.setattr(supervised, "fit_score_weights", lambda scored: next(found) if scored else 1 / 0)
    more = ["steps=2", "validation.share=0.3", "validation.every_steps=1", "validation.pictures=0"]
    run_dir = train(*small, *more, f"run_dir={tmp_path / 'run'}", "checkpoint.every_steps=1").folder
    first, last = open_model(run_dir, "1").usage, open_model(run_dir).usage
    assert (first.alpha, first.fitted[0].settings) == (5, tuple(AHA_SCORE))
    assert (score_weights(last), last.fitted) == (PLAIN_SCORE, ())
    export = convert(run_dir, tmp_path / "export", to="peft", checkpoint="1")
    assert open_model(export).usage == first
    assert ".mp4" not in (export / "jaxstream.json").read_text() + (export / "training-videos.json").read_text()


@pytest.mark.parametrize("kind", ["jaxstream", "hf"])
def test_an_export_continued_as_the_base_keeps_its_system_text_and_layout(small, tmp_path, kind):
    folder = convert(Path(small[2].removeprefix("model.base=")), tmp_path / "base", to=kind)
    plain = [one for one in small if not one.startswith("prompts.system")]

    def continued():
        job = prepare(config(plain, f"model.base={folder}"), tmp_path)
        usage = usage_of(job, set(HEADS))
        return usage.system, usage.layout

    assert continued() == (Usage().system, "shared")
    described = json.loads((folder / "jaxstream.json").read_text())
    described["usage"] |= {"system": SYSTEM, "layout": "per-frame"}
    described["origin"]["training"] = {"recipe": "aha", "step": 1, "data": [], "settings": {}, "metrics": {}}
    (folder / "jaxstream.json").write_text(json.dumps(described))
    assert continued() == (SYSTEM, "per-frame")
