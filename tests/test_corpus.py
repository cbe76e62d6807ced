# ruff: noqa: F811
import json
import shutil
import subprocess
import sys

import pytest

from jaxstream.config import Config
from jaxstream.data import probing
from jaxstream.data.annotations import read_items
from jaxstream.data.corpus import load_corpus
from jaxstream.data.video.container import VideoError
from jaxstream.errors import UserError
from tests.annotations import GROUNDING, LENIENT, folder, lines, load, outline, query, written  # noqa: F401

NAMES = [f"v{n}" for n in range(20)]


@pytest.fixture
def entry(folder):
    folder.videos(**dict.fromkeys(NAMES, 4))
    return folder.grounding(NAMES, each=2)


def shown(examples):
    return {example.clip.name for example in examples}


def test_a_list_file_with_relative_paths(folder, entry, monkeypatch):
    monkeypatch.chdir(folder.path)
    stale = json.dumps({"v0.mp4": {"duration": 99, "valid": False}})
    (folder.path / "meta.json").write_text(stale)
    entry |= {"video_root": "videos", "anno_file": "anno.json", "metadata_path": "meta.json"}
    (folder.path / "list.json").write_text(json.dumps([entry, entry | {"weight": 2}, entry | {"name": "c"}]))
    corpus = load_corpus(Config(data="list.json"))
    assert list(corpus.weights.items()) == [("anno", 1), ("anno-2", 2), ("c", 1)]
    assert list(corpus.summary)[:2] == ["anno: 40 examples, 320 frames", "anno-2 (weight 2): 40 examples, 320 frames"]
    assert (folder.path / "meta.json").read_text() == stale
    with pytest.raises(UserError, match="the name c is taken"):
        load(entry | {"name": "c"}, entry | {"name": "c"})


def test_missing_videos_are_listed_up_to_a_fraction(folder, entry):
    (folder.root / "v0.mp4").unlink()
    folder.videos(v1="", v2="junk", v3="junk", v4="junk")
    corpus = load(entry)
    assert [item["cause"] for item in corpus.left_out] == ["absent", "empty"] + ["broken: not a video"] * 3
    assert list(corpus.summary)[1] == "  videos left out: 5 of 20 (1 absent, 1 empty, 3 broken)"
    folder.videos(v5="")
    with pytest.raises(UserError, match=r"6 of 20 videos .*loader.max_missing_share"):
        load(entry)
    assert len(load(entry, loader={"max_missing_share": 0.3}).train) == 28


def test_a_failed_probe_is_retried(folder, entry, monkeypatch):
    tried = set()

    def flaky(path):
        if path not in tried:
            tried.add(path)
            raise VideoError("busy")
        return folder.probe(path)

    monkeypatch.setattr(probing, "probe", flaky)
    assert not load(entry).left_out


def test_the_probe_cache_follows_the_files(folder, entry, tmp_path, monkeypatch):
    load(entry)
    folder.probed.clear()
    folder.videos(v0=10)
    assert load(entry).train[0].clip.count == 20
    assert folder.probed == ["v0.mp4"]
    (cache,) = (tmp_path / "cache").rglob("*.json")
    cache.write_text('{"v0.mp4": [1')
    assert len(load(entry).train) == 40
    monkeypatch.setenv("JAXSTREAM_CACHE", str(cache))  # A file, so nothing can be written below it.
    assert len(load(entry).train) == 40


def test_pinned_videos_keep_the_run_the_same(folder, entry):
    folder.videos(v0="")
    settings = {"validation": {"share": 0.2}}
    first = load(entry, **settings)
    pinned = json.loads(json.dumps(first.videos))
    folder.videos(v0=4, v1="junk")
    (folder.root / "v2.mp4").unlink()
    moved = folder.root.rename(folder.path / "moved")
    entry["video_root"] = str(moved)
    again = load(entry, pinned=pinned, **settings)
    assert (again.fingerprints, again.videos, again.left_out) == (first.fingerprints, pinned, first.left_out)
    (moved / "v3.mp4").write_text("5")
    with pytest.raises(UserError, match=r"v3.mp4: was 4 s.*is 5 s"):
        load(entry, pinned=pinned, **settings)


def test_fingerprints_name_the_set_that_changed(folder, entry):
    other = folder.grounding(NAMES, file="other.json")
    base = load(entry, other).fingerprints

    def changed(*entries, **settings):
        return {name for name, value in load(*entries, **settings).fingerprints.items() if value != base[name]}

    for change in [{"weight": 2}, {"frame_fps": 1}, {"max_num_frames": 3}, {"max_examples": 3}]:
        assert changed(entry, other | change) == {"other"}
    assert changed(entry, other, seed=1) == changed(other, entry) == {"anno", "other"}
    assert "validation" in changed(entry, other, validation={"share": 0.1})
    rows = [query(f"{name}.mp4", [[0, 2]], "thing 0") for name in NAMES]
    assert changed(entry, folder.entry(GROUNDING, rows, "other.json")) == {"other"}


def test_draws_do_not_depend_on_other_examples(folder, entry):
    whole = {example.id: outline(example) for example in load(entry).train}
    for example in load(folder.grounding(NAMES[:5:-1], each=2)).train:
        assert outline(example) == whole[example.id]


def test_max_examples_probes_only_a_sample(folder):
    names = [f"v{n}" for n in range(600)]
    folder.videos(**{name: 1 for n, name in enumerate(names) if n % 10})
    assert len(load(folder.grounding(names, max_examples=10)).train) == 10
    assert len(folder.probed) <= 256
    assert len(load(folder.grounding(names, max_examples=300)).train) == 300


@pytest.mark.parametrize("seed", range(4))
def test_no_video_lands_on_both_sides(folder, entry, seed):
    nested = folder.grounding([f"videos/{name}" for name in NAMES[5:]], file="nested.json")
    copies = shutil.copytree(folder.root, folder.path / "copies")
    copied = folder.grounding(NAMES[:10], file="copied.json", video_root=str(copies))
    corpus = load(entry, nested | {"video_root": str(folder.path)}, copied, seed=seed, validation={"share": 0.2})
    train, held = ({n.removeprefix("videos/") for n in shown(side)} for side in (corpus.train, corpus.validation))
    assert len(held) >= 4
    assert not train & held
    assert len(corpus.train) + len(corpus.validation) == 65
    assert {example.dataset for example in corpus.validation} == set(corpus.weights)


def test_the_validation_cap_spreads_and_wastes_no_video(folder, entry):
    sets = [folder.grounding(NAMES[:16], file="a.json"), folder.grounding(NAMES[16:], file="b.json")]
    corpus = load(*sets, validation={"share": 0.5, "max_examples": 4})
    assert sorted(example.dataset for example in corpus.validation) == ["a", "a", "b", "b"]
    assert len(corpus.train) == 16
    with pytest.raises(UserError, match="at least two videos"):
        load(folder.grounding(NAMES[:1], each=5), validation={"share": 0.5})


@pytest.mark.parametrize("seed", range(6))
def test_a_video_with_most_of_the_examples_is_trained_on(folder, entry, seed):
    rows = [query(f"{NAMES[0]}.mp4", [[0, 1]], f"thing {n}") for n in range(5)] + [query(f"{NAMES[1]}.mp4", [[0, 1]])]
    sets = folder.entry(GROUNDING, rows, "uneven.json"), folder.grounding([NAMES[0], NAMES[2]], file="even.json")
    corpus = load(*sets, seed=seed, validation={"share": 0.1})
    assert (len(corpus.train), len(corpus.validation)) == (6, 2)


def sheet(folder, marked, file="rows.jsonl"):
    rows = [{"video": f"{name}.mp4", "query": "dog", "spans": [[0, 1]] * (name in marked)} for name in NAMES]
    return folder.entry("plain", lines(*rows), file)


FIRST_VERSION = {"format": 1}


@pytest.mark.parametrize("seed", range(8))
def test_the_split_can_measure_and_changes_only_if_it_must(folder, entry, seed):
    marked = {"v3.mp4", "v8.mp4", "v15.mp4"}
    data, settings = sheet(folder, ["v3", "v8", "v15"]), {"seed": seed, "validation": {"share": 0.1}}
    at_random, corpus = load(data, pinned=FIRST_VERSION, **settings), load(data, **settings)
    held = shown(corpus.validation)
    assert held & marked and shown(corpus.train) & marked and (len(held), len(corpus.train)) == (2, 18)
    assert (held == shown(at_random.validation)) == bool(shown(at_random.validation) & marked)
    for first in (at_random, corpus):
        assert load(data, pinned=json.loads(json.dumps(first.videos)), **settings).fingerprints == first.fingerprints


@pytest.mark.parametrize("seed", range(4))
def test_the_only_positive_is_trained_on_and_the_summary_says_so(folder, entry, seed):
    corpus = load(sheet(folder, ["v3"]), seed=seed, validation={"share": 0.5})
    assert "v3.mp4" in shown(corpus.train) and len(corpus.validation) == 10
    assert "no split can measure relevance_ap" in corpus.summary[-1]


def test_the_validation_cap_keeps_an_example_that_measures(folder, entry):
    corpus = load(entry, validation={"data": [sheet(folder, ["v3"])], "max_examples": 1})
    assert shown(corpus.validation) == {"v3.mp4"}
    assert "cannot measure relevance_ap" in load(entry, validation={"data": [sheet(folder, [])]}).summary[-1]
    folder.videos(v0=100, v1=100)
    rows = [{"video": f"{name}.mp4", "query": "dog", "spans": [[97, 98]]} for name in NAMES[:2]]
    windowed = folder.entry("plain", lines(*rows), "long.jsonl", max_num_frames=10)
    assert load(windowed, validation={"share": 0.5, "max_examples": 2}).validation[0].clip.first == 190


def test_left_out_examples_have_a_cap_that_a_resumed_run_is_spared(folder, entry):
    def data(late):
        times = ["01:05:00,01:12:00"] * late + ["1,2"] * (len(NAMES) - late)
        rows = "".join(f"{name}.mp4,dog,{span}\n" for name, span in zip(NAMES, times, strict=True))
        return folder.entry("plain", "video,query,start,end\n" + rows, "rows.csv")

    assert len(load(data(5)).train) == 15
    cause = r"(?s)6 of the 20 examples.*max_missing_share.*hours:minutes:seconds.*rows.csv: line 2, 3, 4 and 3 more"
    with pytest.raises(UserError, match=cause):
        load(data(6))
    assert len(load(data(6), pinned=load(data(6), **LENIENT).videos).train) == 14


def test_an_item_has_one_id_in_training_and_prediction(folder):
    folder.videos(a=2, b=4)
    rows = [
        {"video": "a.mp4", "query": "dog", "spans": [[0, 1]], "id": "mine"},
        {"video": "a.mp4", "query": "cat", "spans": [[90, 91]], "id": 0},
        {"video": "b.mp4", "query": "dog", "spans": [[0, 1]]},
        {"query": "2+2?", "text": "4"},
    ]
    corpus = load(folder.entry("plain", lines(*rows), "rows.jsonl", max_num_frames=4))
    assert [item.id for item in read_items(folder.path / "rows.jsonl").items] == ["mine", 0, "b.mp4: dog", "text"]
    assert [example.id for example in corpus.train] == ["mine", "b.mp4: dog@0", "b.mp4: dog@4", "text"]
    assert [line["example"] for line in corpus.left_out] == ["0"]


def test_ids_move_no_draw_split_or_fingerprint(folder, entry):
    rows = [{"video": f"{name}.mp4", "query": "dog", "spans": [[0, 1]]} for name in NAMES]
    rows += [{"query": f"{n}+0?", "text": str(n)} for n in range(20)]

    def fingerprints(rows):
        data = folder.entry("plain", lines(*rows), "rows.jsonl", max_examples=30, max_num_frames=5)
        splits = [{"share": 0.3}, {"data": [data], "max_examples": 5}]
        return [load(data, validation=validation).fingerprints for validation in splits]

    assert fingerprints(rows) == fingerprints([row | {"id": f"row {n}"} for n, row in enumerate(rows)])


def test_video_settings_hold_for_sets_that_give_none_of_their_own(folder):
    folder.videos(a=8, short="0.6")
    sheet = written(folder.root, "video,query,start,end\na.mp4,dog,0,1\nshort.mp4,dog,0,0")
    settings = {"video": {"fps": 1, "max_frames": 4}, **LENIENT}
    corpus = load_corpus(Config(data=sheet, validation={"data": sheet}, **settings))
    assert [(one.clip.fps, one.clip.count) for one in corpus.train + corpus.validation] == [(1, 4)] * 4
    assert "  video.max_frames=4 split 1 long examples into 2 windows" in corpus.summary
    assert corpus.left_out[0]["cause"].endswith("at this video.fps")
    assert corpus.max_frames_keys == {"rows": "video.max_frames"}

    entry = {"dataset_cls": "plain", "anno_file": sheet}
    own = load(entry | {"frame_fps": 1, "max_num_frames": 4}, video={"fps": 3, "max_frames": 2}, **LENIENT)
    assert own.fingerprints["rows"] == corpus.fingerprints["rows"]
    assert "  max_num_frames=4 split 1 long examples into 2 windows" in own.summary
    assert own.left_out[0]["cause"].endswith("at this frame_fps")

    release = folder.entry("youcook2", {"a": {"duration": 8, "timestamps": [[0, 4]], "sentences": ["Cut"]}})
    assert [load(release, video=video).train[0].clip.fps for video in ({}, {"fps": 3})] == [0.5, 3]


@pytest.mark.parametrize(("key", "value"), [("fps", 1000), ("fps", 1e-9), ("max_frames", 10**6)])
def test_video_settings_have_the_limits_of_an_entry(entry, key, value):
    with pytest.raises(UserError, match=f"video.{key} is"):
        load(entry, video={key: value})


def test_true_is_no_number_in_a_list(entry):
    with pytest.raises(UserError, match=r"(?s)frame_fps is True.*max_examples is True"):
        load(entry | {"frame_fps": True, "max_examples": True})


def test_named_validation_data_that_overlaps_is_reported(folder, entry):
    (folder.path / "list.json").write_text(json.dumps([folder.grounding(NAMES[:3], file="held.json")]))
    corpus = load(entry, validation={"data": folder.path / "list.json", "max_examples": 2})
    assert (len(corpus.train), len(corpus.validation)) == (40, 2)
    assert "  videos that are also trained on: 2" in corpus.summary


def test_real_videos(shared, tmp_path):
    root = shared / "data/videos/natural"
    names = ["cockatoo.mp4", "book.mkv", "bigbuckbunny.mp4", "LICENSE.intel-sample-videos"]
    (tmp_path / "a.json").write_text(json.dumps([query(name, [[1, 2]]) for name in names]))
    corpus = load({"dataset_cls": GROUNDING, "video_root": root, "anno_file": tmp_path / "a.json"})
    assert corpus.train[0].clip.count == 28
    assert [item["video"] for item in corpus.left_out] == names[3:]


def test_data_code_imports_neither_jax_nor_transformers():
    code = (
        "import sys, jaxstream.data.corpus, jaxstream.data.chat_template, jaxstream.data.plan;"
        "assert not {'jax', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
