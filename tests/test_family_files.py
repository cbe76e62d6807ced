"""The new families' own files: real configs, tokenizers and chat templates, frame sizes, and what is refused."""

import json
import random
import re
import shutil
from fractions import Fraction

import numpy as np
import pytest
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from jaxstream import recipes
from jaxstream.data.example import Clip, Example, Message, StreamTurn
from jaxstream.data.geometry import FrameGeometry
from jaxstream.data.video.write import write_video
from jaxstream.errors import UserError
from jaxstream.files import read_json, write_json
from jaxstream.inference.clock import Clock
from jaxstream.model.backbones.qwen3 import Qwen3Template
from jaxstream.model.network import parameter_shapes
from jaxstream.training.job import prepare
from jaxstream.weights import hf
from jaxstream.weights.hub import local_folder
from tools.benchmark.weights import RANDOM, REAL


@pytest.fixture(scope="module")
def folders(shared, tmp_path_factory):
    """The released Qwen folders, without their weights."""
    root = tmp_path_factory.mktemp("released")
    for name in ("qwen2.5-vl-3b", "qwen3-vl-4b"):
        (root / name).mkdir()
        for file in [
            *(shared / "data/qwen-vl" / name).iterdir(),
            shared / "data/qwen2/merges.txt",
            shared / "data/qwen2/vocab.json",
        ]:
            shutil.copyfile(file, root / name / file.name)
    return root


@pytest.fixture(scope="module", params=["smolvlm", "qwen2.5-vl-3b", "qwen3-vl-4b"])
def released(request):
    if request.param != "smolvlm":
        return request.getfixturevalue("folders") / request.param
    try:
        return local_folder(REAL["smolvlm"], weights=False)
    except UserError as refusal:
        pytest.skip(str(refusal))


def test_a_released_config_gives_the_tensors_that_transformers_builds(released):
    torch = pytest.importorskip("torch")
    spec = hf.open_base(released, weights=False).spec
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(released))
    ours = {
        key: shape[-len(shape) + (len(keys) > 1) :]
        for name, shape in parameter_shapes(spec).items()
        for keys in [spec.adapter_names[0].file_names(name, shape)]
        for key in keys
    }
    assert ours == {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    rope = model.config.text_config.rope_parameters
    assert (spec.decoder.rope_theta, spec.decoder.eps) == (rope["rope_theta"], model.config.text_config.rms_norm_eps)
    assert list(spec.decoder.mrope_section or ()) == rope.get("mrope_section", [])


def conversation(rng):
    texts = ["A dog runs.", " leading space", "two\n\nlines\n", "12 apples", "", "naïve café ☕", ": colon", "\nbreak"]
    turns = [
        StreamTurn(rng.randrange(3), rng.random() < 0.3)
        if rng.random() < 0.5
        else Message(rng.choice(["user", "assistant"]), rng.choice(texts))
        for _ in range(rng.randrange(1, 6))
    ]
    frames = sum(turn.frames for turn in turns if isinstance(turn, StreamTurn))
    first, fps = rng.choice([0, 19, 5999, 12_345]), rng.choice([Fraction(1), Fraction(2), Fraction(333, 1000)])
    clip = Clip("", "", fps, first, frames, aspect=rng.choice([16 / 9, 3 / 4, 1]))
    return Example("", "", clip, (Message("user", "Watch."), *turns))


def as_messages(example, family, system):
    """Each frame is an image, after the text that the family's processor puts before a video's frames."""
    messages, times = [], (float(index / example.clip.fps) for index in example.clip.indices)
    stamps = {
        "smolvlm": lambda time: f"\nFrame from {int(time // 60):02d}:{int(time % 60):02d}:",
        "qwen2_5_vl": lambda time: "",
        "qwen3_vl": lambda time: f"<{time:.1f} seconds>",
    }
    for turn in [Message("system", system)] * bool(system) + list(example.turns):
        if isinstance(turn, Message):
            messages.append({"role": turn.role, "content": [{"type": "text", "text": turn.text}]})
            continue
        frames = [
            [{"type": "text", "text": stamps[family](next(times))}, {"type": "image"}] for _ in range(turn.frames)
        ]
        contents = frames if turn.per_frame else [[part for frame in frames for part in frame]]
        messages += [{"role": "user", "content": content} for content in contents if content]
    return messages


@pytest.mark.parametrize("system", ["", "You watch a video."])
def test_prompts_equal_those_of_the_familys_own_template(released, system):
    source, rng = hf.open_base(released, weights=False), random.Random(0)
    template, family = source.chat_template(system), source.spec.family
    tokenizer = transformers.AutoTokenizer.from_pretrained(released)
    stock = read_json(released / "chat_template.json")["chat_template"]
    placeholder = source.spec.config_tokens["image_token_id"]
    wrapped = "<fake_token_around_image><global-img>{}<fake_token_around_image>" if family == "smolvlm" else "{}"

    examples = [conversation(rng) for _ in range(60)]
    for example, sizes in zip(examples, template.sizes(examples), strict=True):
        text, with_exported_template = (
            tokenizer.apply_chat_template(messages, chat_template=jinja, add_generation_prompt=True, tokenize=False)
            for messages, jinja in (
                (as_messages(example, family, system), stock),
                (as_messages(example, family, ""), template.jinja(stock)),
            )
        )
        count = len(template.geometry.ids(template.size_of(example.clip)))
        wanted = tokenizer(text.replace(placeholder, wrapped.format(placeholder * count)), add_special_tokens=False)
        encoded = template.encode(example)
        found = np.where(encoded.tokens < 0, tokenizer.convert_tokens_to_ids(placeholder), encoded.tokens)
        assert [*found, *template.before_reply("turn")] == wanted.input_ids and with_exported_template == text
        assert list(map(len, encoded)) == sizes.tolist()
    stops = np.atleast_1d(read_json(released / "generation_config.json")["eos_token_id"])
    assert set(template.stops) == set(stops)


@pytest.mark.parametrize("budget", [4, 49, 64, 100, 256, 1024])
def test_common_videos_get_the_size_that_transformers_gives_them(budget):
    geometry = RANDOM["qwen3-vl-8b"].replace(tokens_per_frame=budget).geometry
    assert len(geometry.sizes) <= 9 and max(len(geometry.ids(size)) for size in geometry.sizes) <= budget
    for width, height in [(1920, 1080), (1080, 1920), (1600, 1200), (1200, 1600), (1440, 1440), (2560, 1066)]:
        theirs, ours = smart_resize(height, width, 32, 1, budget * 32**2)[::-1], geometry.size_for(width / height)
        distortion = [abs(np.log(size[0] / size[1] * height / width)) for size in (ours, theirs)]
        assert ours == theirs or (budget not in (49, 64, 256) and distortion[0] <= distortion[1])


def test_m_rope_gives_the_known_positions_and_the_clock_follows_them_in_any_pieces():
    geometry = FrameGeometry(((3, 2), (2, 2)), 6, token_side=1)
    frame = [7, *geometry.ids((3, 2)), 8]
    ids = [5, 5, *frame, *frame, 5]
    positions = geometry.positions(np.array(ids))
    assert positions.T.tolist() == [
        [0, 1, 2, 3, 3, 3, 3, 3, 3, 6, 7, 8, 8, 8, 8, 8, 8, 11, 12],
        [0, 1, 2, 3, 3, 3, 4, 4, 4, 6, 7, 8, 8, 8, 9, 9, 9, 11, 12],
        [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7, 8, 9, 10, 8, 9, 10, 11, 12],
    ]
    for full in range(len(ids)):
        for cut in (0, 1, 3, 9, 10, 17, 19):
            clock = Clock.start(0, full + 1).after(ids[:cut], geometry).after(ids[cut:], geometry)
            assert clock == (full, tuple(positions[full]), 19, 13)


def nested(**changes):
    return lambda config: config | {"text_config": config["text_config"] | changes}


YARN = {"rope_type": "yarn", "factor": 3.0, "mrope_section": [24, 20, 20]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config | {"model_type": "qwen3_5"}, "Qwen3.5 are recurrent"),
        (lambda config: config | {"model_type": "qwen3_vl_moe"}, "mixtures of experts"),
        (lambda config: config | {"model_type": "qwen2_vl"}, r"'qwen2_vl' is not supported.*SmolVLM2.*Qwen3-VL"),
        (lambda config: config | {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        (lambda config: config | {"vision_config": "siglip"}, "vision_config should be an object"),
        (nested(rope_scaling=YARN), "RoPE scaling"),
        (nested(rope_scaling={"mrope_section": [8, 8, 8]}), "mrope_section"),
        (nested(attention_bias=True), "attention_bias"),
        (lambda config: config | {"vision_config": {"spatial_merge_size": 3}}, "spatial_merge_size = 3"),
        (lambda config: config | {"vision_config": {"depth": 10}}, "deepstack_visual_indexes"),
    ],
)
def test_what_is_not_computed_is_refused_before_the_weights_are_fetched(
    folders, change, message, tmp_path, monkeypatch
):
    write_json(tmp_path / "config.json", change(read_json(folders / "qwen3-vl-4b" / "config.json")))
    asked = []
    monkeypatch.setattr(hf, "local_folder", lambda _, weights: asked.append(weights) or tmp_path)
    with pytest.raises(UserError, match=f"{re.escape(str(tmp_path))}/config.json: .*{message}"):
        hf.open_base("someone/model")
    assert asked == [False]


@pytest.mark.parametrize("change", [{"image_mean": [0.1] * 3}, {"resample": 2}, {"rescale_factor": 1.0}])
def test_a_processor_that_makes_other_pixels_is_refused(folders, change, tmp_path):
    base = shutil.copytree(folders / "qwen3-vl-4b", tmp_path / "base")
    usual = {"image_mean": [0.5] * 3, "resample": 3, "rescale_factor": 1 / 255}
    write_json(base / "processor_config.json", {"image_processor": usual | change, "video_processor": usual})
    with pytest.raises(UserError, match=f"/processor_config.json: {next(iter(change))}"):
        hf.open_base(base, weights=False)


def test_a_run_says_when_an_example_is_longer_than_the_base_was_trained_on(folders, tmp_path, capsys):
    """Twenty frames take over 1,300 tokens, and under M-RoPE fewer than 500 positions."""
    base = shutil.copytree(folders / "qwen3-vl-4b", tmp_path / "base")
    write_video(tmp_path / "a.mp4", np.zeros((20, 36, 64, 3), np.uint8), 2)
    (tmp_path / "clips.csv").write_text("video,query,start,end\na.mp4,a dog,0,1\n")
    config = recipes.load_config("qwen3-vl", f"model.base={base}", f"data={tmp_path / 'clips.csv'}", "video.fps=2")
    for known in (500, 300):
        write_json(base / "config.json", nested(max_position_embeddings=known)(read_json(base / "config.json")))
        prepare(config, tmp_path, weights=False)
        assert (f"past the {known} positions" in capsys.readouterr().err) == (known == 300)


@pytest.mark.parametrize("system", ["", "You watch a video."])
def test_the_exported_template_of_text_only_qwen3_has_a_system_turn_only_if_we_do(folders, system):
    source, folder = hf.open_base(folders / "qwen3-vl-4b", weights=False), folders / "qwen3-vl-4b"
    template = Qwen3Template(source.tokenizer, system, source.spec.geometry)
    turns = (Message("user", "Hi"), Message("assistant", "Hello."))
    theirs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": turn.role, "content": turn.text} for turn in turns], chat_template=template.jinja(None)
    )
    assert theirs["input_ids"] == template.encode(Example("", "", None, turns)).tokens.tolist()


def test_tokens_per_frame_is_refused_for_other_families(small, tmp_path):
    with pytest.raises(UserError, match=r"model.tokens_per_frame is for Qwen"):
        prepare(recipes.load_config(*small, "model.tokens_per_frame=16"), tmp_path, weights=False)


def test_a_video_with_wide_pixels_trains_at_the_shape_that_it_is_watched_at(folders, tmp_path, monkeypatch):
    """That holds too where the probe cache is from a release that did not look at the shape of pixels."""
    import av

    from jaxstream.data.video import read_frames

    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", rate=2, width=64, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(16, 9)
        for frame in [*[av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8)) for _ in range(4)], None]:
            file.mux(stream.encode(frame))
    (tmp_path / "clips.csv").write_text("video,query,start,end\na.mp4,a dog,0,1\n")
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    config = recipes.load_config("qwen3-vl", f"model.base={folders / 'qwen3-vl-4b'}", f"data={tmp_path / 'clips.csv'}")
    for _ in range(2):
        job = prepare(config, tmp_path, weights=False)
        watched = job.template.geometry.preprocess(next(read_frames(tmp_path / "a.mp4", Fraction(2))))
        assert job.template.size_of(job.examples[0].clip) == watched.shape[1::-1] == (320, 192)
        (cache,) = (tmp_path / "cache").glob("probes-v1/*")
        cache.write_text(json.dumps({name: [at, probe[:5]] for name, (at, probe) in read_json(cache).items()}))


def test_an_hdr_frame_is_scaled_only_by_the_familys_own_filter(tmp_path):
    from jaxstream.data.video import read_frames
    from tests.test_display import write_frames

    signal = np.random.default_rng(0).uniform(0, 1, (360, 640, 3))
    path = write_frames(tmp_path / "video.mkv", signal, Fraction(2), transfer=18, primaries=9)
    geometry = RANDOM["qwen3-vl-8b"].geometry
    found, wanted = (geometry.preprocess(next(read_frames(path, Fraction(2), fit=x))) for x in (geometry.fit, None))
    np.testing.assert_array_equal(found, wanted)


def test_text_only_qwen3_agrees_with_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    from jaxstream.convert import convert
    from jaxstream.demo.random_model import learn_tokenizer
    from jaxstream.inference.batch import Seen, Task, run_tasks
    from jaxstream.inference.engine import Engine
    from jaxstream.inference.loading import LoadedModel
    from jaxstream.inference.settings import WatchSettings
    from tests.hf_models import TEXTS, randomise

    sizes = {"hidden_size": 40, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 320}
    config = transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
    randomise(transformers.Qwen3ForCausalLM(config)).save_pretrained(tmp_path / "base")
    learn_tokenizer(TEXTS, 320).save(tmp_path / "base")
    model = LoadedModel.load(tmp_path / "base", WatchSettings(max_reply_tokens=8))
    (reply,) = (x.moment.reply for x in run_tasks(Engine(model), [Task(None, [[(0, "Hi")]])]) if isinstance(x, Seen))

    export = convert(tmp_path / "base", tmp_path / "hf", to="hf")
    theirs, tokenizer = (
        kind.from_pretrained(export) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    prompt = tokenizer("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").input_ids
    with torch.no_grad():
        logits = theirs(torch.tensor([[*prompt, *reply.tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).max(-1)
    assert isinstance(theirs, transformers.Qwen3ForCausalLM) and best.indices.tolist() == list(reply.tokens)
    np.testing.assert_allclose(reply.log_probabilities, best.values, atol=1e-5)
