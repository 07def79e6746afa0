"""The dashboard in a cell's output: saved, exported, unloaded, and under the keyboard."""

import json
import re

import nbformat
import pytest

from tests.browser import cells
from tests.browser.lab import NOTEBOOK, expect

pytestmark = pytest.mark.browser

# What an exported page gives a widget: its saved state, and no one to talk to.
RENDER_SAVED_STATE = """async state => {
    const url = URL.createObjectURL(new Blob([state._esm], {type: 'text/javascript'}));
    const model = {get: name => state[name], send() {}, on() {}, off() {}};
    (await import(url)).default.render({model, el: document.body});
}"""


def test_saved_and_exported_output_is_a_dated_table(lab):
    from nbconvert import HTMLExporter

    name = lab.page.evaluate(f"{NOTEBOOK}.context.path")
    lab.run("import multiprocessing as mp\nwith mp.Pool(1) as pool: pool.map(abs, range(7))\n%mpnb")
    expect(lab.widget.get_by_role("switch")).to_be_visible()
    lab.run("""
        import json, mpnb
        with open("state.json", "w") as file:
            json.dump(mpnb.dashboard().get_state(), file)
    """)
    lab.save()
    lab.reset()

    table = re.compile(r"Snapshot taken \d{4}-\d\d-\d\d \d\d:\d\d.*abs .* 7/7", re.DOTALL)
    lab.switch_to(name)
    expect(lab.widget).to_contain_text("Not live · mpnb is not loaded")
    expect(lab.widget).to_contain_text(table)
    expect(lab.widget.locator("button")).to_have_count(0)
    lab.wait_for_kernel()
    lab.load()
    expect(lab.widget.get_by_role("switch")).to_be_visible()

    html, _ = HTMLExporter().from_notebook_node(nbformat.read(lab.server.folder / name, 4))
    with lab.page.context.browser.new_page() as page:
        page.route("**/*", lambda route: route.abort())
        page.set_content(html)
        expect(page.locator(".jp-OutputArea-output").last).to_contain_text(table)
        expect(page.locator("button:visible")).to_have_count(0)

        state = json.loads((lab.server.folder / "state.json").read_text())
        page.set_content("")
        page.add_style_tag(content=state["_css"])
        page.evaluate(RENDER_SAVED_STATE, state)
        expect(page.locator(".mpnb-top")).to_contain_text("Snapshot taken")
        expect(page.locator(".mpnb-job")).to_contain_text("7 / 7")
        expect(page.locator("button:visible")).to_have_count(0)


def test_switch_after_an_unload_and_a_load(lab):
    lab.click_sidebar_tab()
    lab.run(f"%mpnb\n{cells.IN_A_BOX}")
    output, widget = lab.widget.first, lab.widget.last
    switches = lab.page.get_by_role("switch", name="Single process")
    expect(switches).to_have_count(3)
    # In a notebook, Space scrolls and Enter edits the cell, unless they are kept from it.
    for view, key, checked in [(output, "Enter", True), (widget, " ", False), (output, " ", True)]:
        view.get_by_role("switch").press(key)
        for switch in switches.all():
            expect(switch).to_be_checked(checked=checked)
        expect(view.get_by_role("switch")).to_be_focused()

    lab.run("%unload_ext mpnb")
    for view in (lab.sidebar, output, widget):
        expect(view).to_contain_text("mpnb is not loaded")
    expect(switches).to_have_count(0)

    # The kernel is not free again until the switch has been heard.
    cell = lab.start("\n    %load_ext mpnb" + cells.STUCK_POOL)
    widget.scroll_into_view_if_needed()
    lab.wait_until_stuck(widget)
    expect(lab.sidebar.get_by_role("switch")).not_to_be_checked()
    widget.get_by_role("switch").click()
    assert cells.SQUARES in lab.finish(cell)
    output.scroll_into_view_if_needed()
    expect(output.get_by_role("switch")).to_be_checked()
