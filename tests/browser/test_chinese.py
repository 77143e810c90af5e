"""The viewer speaks the language of its report."""

import pytest

pytest.importorskip("playwright")
pytest.importorskip("jupyterlab")

from playwright.sync_api import expect

from browser.locators import SAVED
from reporting import BROKEN, watch_source


def test_a_chinese_report_has_chinese_labels(view, tmp_path):
    viewer = view(watch_source(tmp_path, BROKEN, lang="zh").to_dict())
    expect(viewer).to_have_attribute("lang", "zh")
    expect(viewer.get_by_role("heading")).to_contain_text("y += 1 覆盖了 y")
    expect(viewer.locator(".gw-fix").first).to_contain_text("修复：改成非原地操作")
    viewer.locator(SAVED).click()
    expect(viewer.get_by_role("complementary", name="详情")).to_contain_text("调用栈")
    viewer.get_by_role("button", name="下一步").click()
    expect(viewer.get_by_role("group", name="回放")).to_contain_text("第 1 步，共")
