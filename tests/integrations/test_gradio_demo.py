"""The demo: its session logic, its server, and, where Playwright and Chromium are installed, its page."""

import os
import re
import shutil

import pytest
from helpers.factories import build_model, build_pipeline, build_text_model, find_free_port, record_forward_batch_sizes

import hf_diffusion_lm as hd
from hf_diffusion_lm.integrations.demo_session import DemoControls, stream_frames

MARKUP = "<b>a</b>"


def test_stream_yields_partial_frames_and_then_the_result():
    pipe = build_pipeline(build_text_model())
    controls = DemoControls(seed=0, sampler="confidence", step_delay=0.06, constraint_kind="regex", pattern=r"\d{3}")
    *frames, last_frame = stream_frames(pipe, "a[MASK*3]t", controls)
    assert any(span.kind == "mask" for frame in frames for span in frame.spans)
    (expected,) = pipe("a[MASK*3]t", seed=0, sampler="confidence", regex=r"\d{3}")
    assert last_frame.generated_text == expected["generated_text"] == "".join(span.text for span in last_frame.spans)


def test_closing_the_stream_stops_generation():
    model = build_text_model()
    batch_sizes = record_forward_batch_sizes(model)
    controls = DemoControls(max_new_tokens=60, sampler="remask", step_delay=0.2)
    frames = stream_frames(build_pipeline(model), "", controls)
    next(frames)
    frames.close()
    assert len(batch_sizes) < 20


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        (DemoControls(max_new_tokens=5000), "max_new_tokens must be an integer from 0 to 4,096"),
        (DemoControls(constraint_kind="JSON schema", pattern="{"), "not a valid JSON object"),
        (DemoControls(label="x"), "this model has no classes"),
    ],
)
def test_invalid_control_raises_a_value_error(controls, message):
    with pytest.raises(ValueError, match=message):
        list(stream_frames(build_pipeline(build_text_model()), "", controls))


def test_command_serves_on_loopback_without_sharing_or_analytics(command, monkeypatch):
    gradio = pytest.importorskip("gradio")
    launches = []

    def record_launch(demo, **options):
        launches.append((demo, options))
        return None, "http://127.0.0.1/", None

    monkeypatch.setattr(gradio.Blocks, "launch", record_launch)
    monkeypatch.setattr(gradio.Blocks, "block_thread", lambda demo: None)
    build_text_model().save_pretrained("model")
    assert "http://127.0.0.1/" in command("demo", "model", "--port", 8123)
    ((demo, options),) = launches
    assert (options["server_name"], options["server_port"], options["share"]) == ("127.0.0.1", 8123, False)
    assert demo.analytics_enabled is False


@pytest.mark.skipif(not os.getenv("RUN_BROWSER_TESTS"), reason="Set RUN_BROWSER_TESTS=1, with Playwright and Chromium.")
def test_page_generates_chats_and_shows_markup_and_errors_as_text():
    from playwright.sync_api import expect, sync_playwright

    tokenizer = hd.train_tokenizer("byte", [])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}:{% endfor %}"
    token_fields = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = build_model(vocab_size=len(tokenizer), class_names=["a", "b"], max_position_embeddings=64, **token_fields)
    model.tokenizer = tokenizer
    demo = hd.build_demo(model)
    _, url, _ = demo.launch(server_name="127.0.0.1", server_port=find_free_port(), prevent_thread_lock=True)
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    blocked_urls = []
    expect.set_options(timeout=60_000)
    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
            page.route(
                lambda address: not address.startswith(url),
                lambda route: (blocked_urls.append(route.request.url), route.abort()),
            )
            page.goto(url)
            live_view = page.locator("#live-view")
            page.get_by_label("Prompt").fill("${1+1}{{a}} ")
            page.get_by_label("regex", exact=True).check()
            page.get_by_label("Regex or JSON schema").fill(MARKUP)
            page.get_by_label("Label", exact=True).click()
            page.get_by_role("option", name="b").click()
            page.get_by_role("button", name="Generate", exact=True).click()
            expect(page.get_by_label("Result")).to_have_value("${1+1}{{a}} " + MARKUP)
            expect(live_view).to_contain_text("${1+1}{{a}} " + MARKUP)

            page.get_by_role("tab", name="Chat").click()
            for message in ("x", "y"):
                page.get_by_label("Message").fill(message)
                page.get_by_role("button", name="Send").click()
                expect(page.get_by_label("Conversation")).to_have_value(
                    re.compile(f"{message}\n\nassistant: {MARKUP}$")
                )
            expect(page.get_by_label("Conversation")).to_have_value(re.compile("^user: x"))
            assert live_view.locator("b").count() == 0

            page.get_by_role("button", name="Clear").click()
            expect(page.get_by_label("Conversation")).to_have_value("")
            page.get_by_label("number input for Delay").fill("0.5")
            page.get_by_role("button", name="Send").click()
            expect(live_view).to_contain_text("░")
            page.get_by_role("button", name="Stop").click()
            expect(live_view).to_contain_text("Stopped at step")

            page.wait_for_timeout(3000)  # Gradio ignores a click until the previous event has closed.
            page.get_by_label("Regex or JSON schema").fill("a{99}")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_label("Error")).to_have_value(re.compile("satisfies regex"))
    finally:
        demo.close()
    assert blocked_urls == []
