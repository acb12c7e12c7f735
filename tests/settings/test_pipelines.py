from pathlib import Path

import pytest

from app.settings import SettingsError, load_settings


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("{name: a, model: m, prompt: '{{ input '}", "steps[0].prompt: line 1 of the template"),
        ("{name: a, model: m, prompt: '{{ input | loud }}'}", "No filter named 'loud'"),
        ("{name: a, model: m, prompt: {{ input }} }", "needs quotes"),
        ("{name: a, model: m, prompt: '{{ inptu }}'}", "prompt of step a uses inptu"),
        ("{name: a, model: m, prompt: '{{ item }}'}", "uses item"),
        ("{name: a, model: m, prompt: '{{ steps.b }}'}", "step a uses the unknown step b"),
        ("{name: a, model: m, prompt: '{{ steps[input] }}'}", "must name each step"),
        (
            "{name: a, model: m, when: steps.b}, {name: b, model: m, when: steps.a}",
            "the steps form a cycle: a -> b -> a",
        ),
        ("{name: a, model: m}, {name: a, model: m}", "two steps are named a"),
        ("{name: a}", "needs either a model or a url"),
        ("{name: a, url: 'http://h', prompt: x}", "step a has prompt"),
        ("{name: a, url: 'http://h/{{ input }}'}", "a url is not a template"),
        ("{name: a, model: p}", "names a pipeline"),
        ("{name: a, model: m, backend: nobody}", "names the backend nobody; there are"),
        ("{name: a, model: m, promt: x}", "did you mean prompt"),
        ("{name: a, model: m, options: {max_tokens: 5}}", "did you mean num_predict"),
    ],
    ids=range(16),
)
def test_a_mistake_is_reported_at_load_with_its_place(steps, message):
    Path("corral.yaml").write_text(f"pipelines:\n  p:\n    steps: [{steps}]")
    with pytest.raises(SettingsError, match=r"^corral\.yaml(: pipelines|, line 3)") as error:
        load_settings(Path("corral.yaml"))
    assert message in str(error.value)
