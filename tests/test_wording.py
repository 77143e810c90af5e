"""The catalogue: every language says all that English does, with the same values."""

import re
import string
from pathlib import Path

import pytest

import gradwatch
from gradwatch.wording import catalogue, listing, say
from gradwatch.wording.languages import ENGLISH, LANGUAGES, speaking

PACKAGE = Path(gradwatch.__file__).parent
TRANSLATIONS = [language for language in LANGUAGES if language != ENGLISH]


def templates(entry, key=""):
    """Each dotted key with its template. The forms of a plural count as one."""
    if isinstance(entry, dict) and set(entry) == {"one", "other"}:
        return {key: entry["other"]}
    if isinstance(entry, str):
        return {key: entry}
    children = entry.items() if isinstance(entry, dict) else enumerate(entry)
    found = (templates(child, f"{key}.{name}".lstrip(".")) for name, child in children)
    return {key: template for one in found for key, template in one.items()}


def placeholders(template):
    return {part[1:] for part in string.Formatter().parse(template) if part[1] is not None}


def test_each_folder_is_a_language():
    assert {path.parent.name for path in PACKAGE.glob("wording/*/*.toml")} == set(LANGUAGES)


@pytest.mark.parametrize("language", TRANSLATIONS)
def test_a_translation_has_the_same_keys_and_placeholders(language):
    english, translated = templates(catalogue(ENGLISH)), templates(catalogue(language))
    assert set(translated) ^ set(english) == set()
    differing = [k for k in english if placeholders(english[k]) != placeholders(translated[k])]
    assert differing == []


@pytest.mark.parametrize("language", TRANSLATIONS)
def test_a_translation_quotes_the_same_code(language):
    english, translated = templates(catalogue(ENGLISH)), templates(catalogue(language))
    for key, template in english.items():
        spans = [set(re.findall("`.+?`", text)) for text in (template, translated[key])]
        assert spans[0] == spans[1], key


def test_every_key_that_the_source_names_is_in_the_catalogue():
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    named = set(re.findall(r"""\b(?:say|sentence)\(\s*["']([\w.]+)["']""", source))
    assert len(named) > 200
    assert named - set(templates(catalogue(ENGLISH))) == set()


def test_chinese_has_spaces_beside_latin_letters_only():
    with speaking("zh"):
        assert say("headline.unknown", tensor="`y`", node="`Exp`").startswith("`y` 在被 `Exp` 保存")
        vague = say("headline.unknown", tensor=say("words.a_tensor"), node=say("words.a_node"))
        assert vague.startswith("某个张量在被某个节点保存")
        assert say("step.write", writer="`f('甲 乙')`", tensors="丙 丁") == "`f('甲 乙')` 写入丙 丁"
        assert listing(["`a`", "`b`", "`c`", "`d`"]) == "`a`、`b`、`c` 和另外 1 个"
