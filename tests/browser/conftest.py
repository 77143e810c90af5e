"""A browser, a page, JupyterLab and a kernel each take seconds to start, so tests share them."""

import importlib.util

import pytest

# The tests skip themselves where these are missing, but this file is imported first.
if all(importlib.util.find_spec(name) for name in ("playwright", "jupyterlab", "nbclient")):
    from browser import pages
    from browser.samples import OnDemand, last_report, sample_runner
    from browser.server import isolated_environment, jupyter_server
    from gradwatch.render.page import to_page


# Playwright's event loop shuts out any other, so it must not outlive these tests.
@pytest.fixture(scope="package")
def browser():
    with pages.chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with jupyter_server(tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture(scope="package")
def shared_pages(browser):
    """By their use. Each has a context of its own, whose cache keeps scripts compiled."""
    return OnDemand(lambda _: pages.new_context(browser).new_page())


@pytest.fixture
def page(shared_pages, request):
    """For files. A test that changes how its page works asks for `own_page` too."""
    if "own_page" in request.fixturenames:
        yield request.getfixturevalue("own_page")
    else:
        yield shared_pages["files"]
        shared_pages["files"].set_viewport_size(pages.VIEWPORT)


@pytest.fixture
def own_page(browser):
    with pages.new_context(browser) as context:
        yield context.new_page()


@pytest.fixture
def app():
    return "lab"


@pytest.fixture
def app_page(shared_pages, server, app, request):
    """For `app`. JupyterLab stays loaded in it, unless a test fails and may have left a mess."""
    if app == "notebook":
        pytest.importorskip("notebook")
    page, failures = shared_pages[app], request.session.testsfailed
    yield page
    if request.session.testsfailed > failures:
        shared_pages.pop(app).context.close()
    elif app == "lab":
        pages.clear_lab(page)
    else:
        for tab in page.context.pages[1:]:
            tab.close()
        page.goto("about:blank")


@pytest.fixture(scope="package")
def executed(tmp_path_factory):
    """The sample programs' cells with their outputs, by name."""
    with sample_runner(isolated_environment(tmp_path_factory.mktemp("kernel"))) as run:
        yield OnDemand(run)


@pytest.fixture(scope="package")
def reports(executed):
    """The report of each sample's last cell."""
    return OnDemand(lambda name: last_report(executed[name]))


@pytest.fixture
def open_html(page, tmp_path):
    """Opens a file with the network off, and fails the test if the page's scripts raise."""
    errors = []

    def note(error):
        errors.append(error)

    page.on("pageerror", note)
    page.context.set_offline(True)

    def open_html(html):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())

    yield open_html
    page.remove_listener("pageerror", note)
    assert errors == []


@pytest.fixture
def view(page, open_html, reports):
    """Opens a report, or the named sample's, as a standalone page, and returns its viewer."""

    def view(sample):
        open_html(to_page(reports[sample] if isinstance(sample, str) else sample))
        return pages.wait_for_graph(page.locator(".gradwatch"))

    return view
