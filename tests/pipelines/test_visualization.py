import html
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import transformers
from helpers.factories import build_model, build_pipeline, build_text_model

import hf_diffusion_lm as hd

SAMPLING_CASES = pytest.mark.parametrize(
    ("process", "options"),
    [("absorbing", {}), ("absorbing", {"sampler": "remask"}), ("uniform", {}), ("uniform", {"block_length": 8})],
    ids=["absorbing", "remask", "uniform", "uniform blocks"],
)


class RecordingStreamer:
    def __init__(self):
        self.chunks = []
        self.drafts = []
        self.end_count = 0

    def put(self, token_ids):
        self.chunks.append(token_ids)

    def put_draft(self, token_ids):
        self.drafts.append(token_ids)

    def end(self):
        self.end_count += 1


@SAMPLING_CASES
@pytest.mark.parametrize("eos_token_id", [[], [3]], ids=["no EOS", "EOS"])
def test_streamer_receives_prompt_then_only_final_tokens(process, options, eos_token_id):
    model = build_model(process, pad_token_id=10)
    streamer = RecordingStreamer()
    states = []
    options = options | {"seed": 0, "eos_token_id": eos_token_id}
    (output_ids,) = model.generate([[1, 2]], streamer=streamer, callback=states.append, **options)
    prompt_ids, *chunks = streamer.chunks
    assert prompt_ids.tolist() == [[1, 2]]
    assert torch.equal(torch.cat(chunks), output_ids[output_ids != 10][2:])
    assert streamer.end_count == 1
    assert len(streamer.drafts) == len(states) - 1 == states[-1].step
    assert torch.equal(output_ids, model.generate([[1, 2]], **options)[0])


def test_transformers_streamers_give_pipeline_text(capsys):
    model = build_text_model()
    pipe = build_pipeline(model, seed=0, suppress_tokens=[model.config.eos_token_id])
    streamer = transformers.TextIteratorStreamer(model.tokenizer, skip_prompt=True, timeout=1)
    (output,) = pipe("the [MASK*9] sat [MASK*5]", streamer=streamer)
    assert "the " + "".join(streamer) == output["generated_text"]
    pipe("the ", max_new_tokens=4, streamer=transformers.TextDiffusionStreamer(model.tokenizer))
    assert "<mask>" * 4 in capsys.readouterr().out


def test_streamer_is_ended_after_error():
    streamer = RecordingStreamer()
    with pytest.raises(ValueError, match="one sequence at a time"):
        build_model().generate(num_return_sequences=2, streamer=streamer)
    assert streamer.end_count == 1


@SAMPLING_CASES
@pytest.mark.parametrize("records", [False, True])
def test_trajectory_ends_with_generated_text(process, options, records):
    pipe = build_pipeline(build_text_model(process, records=records), seed=0, return_trajectory=True, **options)
    for (output,) in pipe(["the dog ran [MASK*12] home", "a [MASK*9].", "the"], batch_size=1 + records):
        texts = output["trajectory"].texts
        assert texts[-1] == output["generated_text"]
        assert len(set(texts)) > 2
        assert ("░" in texts[0]) == (process == "absorbing")


def test_trajectory_html_escapes_markup_and_control_characters():
    text = "</pre><script>alert(1)</script>\"'&amp; {{x}} \x1b[2J "
    tokenizer = hd.train_tokenizer("char", [text])
    model = build_model(vocab_size=len(tokenizer), mask_token_id=tokenizer.mask_token_id, max_position_embeddings=256)
    (output,) = build_pipeline(model, tokenizer=tokenizer)(f"{text}[MASK*200]", return_trajectory=True, seed=0)
    output["trajectory"].save("run.HTML")
    page = Path("run.HTML").read_text(encoding="utf-8")
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert tags == {"meta", "title", "div", "button", "input", "pre", "small", "span"}
    assert output["trajectory"]._repr_html_() in page
    assert "\x1b" not in page
    last_frame = re.search(r'anywhere"><small>.*?\n(.*?)</pre>', page, re.S)[1]
    assert html.unescape(re.sub("<.*?>", "", last_frame)) == output["generated_text"].replace("\x1b", "\ufffd")
