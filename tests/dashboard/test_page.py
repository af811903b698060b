"""The page's controls and states in a real browser, over made-up swarms."""

import pytest
from msgspec.structs import replace

from distro_swarm.dashboard import stats
from distro_swarm.protocol.identity import peer_id
from distro_swarm.protocol.standing import Bar, Standing
from tests.dashboard.client import HOSTILE, until
from tests.dashboard.scene import Scene, Still, keys, serving

ANN, BOB, CAT = keys(3)


def open_page(browser, url, selector="#rows tr"):
    browser.get(url)
    until(lambda: browser.texts(selector), "the page")


def test_sorting_paging_finding_copying_and_themes(browser, tmp_path):
    scene = Scene(tmp_path, rounds=2000)
    scene.crowd(25, 1500)
    with serving(Still(snapshot := scene.snapshot())) as url:
        open_page(browser, url)
        by_credit = [peer.reported.name for peer in snapshot.stats.peers]
        assert browser.texts("#rows .name a") == by_credit[:10]
        browser.one("#next").click()
        assert browser.texts("#rows .name a") == by_credit[10:20]
        for _ in range(2):
            browser.one("th.speed button").click()
        speeds = sorted(filter(None, (peer.reported.tokens_per_second for peer in snapshot.stats.peers)))
        assert list(map(float, browser.texts("#rows .speed"))) == speeds[:10]
        browser.one("th.name button").click()
        browser.one("#filter").send_keys("PEER-2")
        assert browser.texts("#rows .name a") == ["peer-2", *(f"peer-2{digit}" for digit in range(5))]

        browser.one("#range [value=recent]").click()
        assert browser.one("#loss-chart .plot").get_attribute("data-points") == "128"

        browser.one("#copy").click()
        until(lambda: browser.text("#copy") == "Copied", "the copy")
        browser.set_permissions("clipboard-read", "granted")
        assert browser.execute_script("return navigator.clipboard.readText()") == snapshot.stats.run.join

        light = browser.one("body").value_of_css_property("background-color")
        browser.one("#theme").click()
        open_page(browser, url)
        assert browser.one("body").value_of_css_property("background-color") != light
        assert browser.complaints() == []


def test_rounds_whose_loss_nobody_told_are_not_drawn_at_zero(browser, scene):
    scene.grow(3, keys(2), loss=0.0)
    with serving(source := Still(scene.snapshot())) as url:
        open_page(browser, url)
        assert browser.text("#loss-chart .plot") == "The loss appears once a peer has told it."
        assert "No peer has told it" in browser.text("body")

        scene.grow(1, keys(2), loss=2.5)
        source.show(scene.snapshot())
        until(lambda: "From 2.500 at round 4" in browser.text("body"), "the first loss")


def test_traffic_gives_both_ratios_and_its_window(browser, scene):
    with serving(source := Still(scene.snapshot())) as url:
        open_page(browser, url, "#traffic p")
        assert browser.texts("#traffic strong") == ["6,667×"]

        scene.crowd(3, 100)
        source.show(scene.snapshot())
        until(lambda: browser.texts("#traffic b") == ["84 MB", "8.4 kB", "8.82 kB"], "the totals")
        assert browser.texts("#traffic strong") == ["6,667×", "4,878×"]
        assert "since 15 Jan 2027" in browser.text("#traffic") and browser.complaints() == []


@pytest.mark.parametrize("width", [320, 800])
def test_long_names_do_not_widen_the_page(browser, scene, width):
    scene.grow(3, [ANN, BOB])
    scene.say(ANN, "W" * 64, "catching up", device="W" * 64)
    scene.say(BOB, HOSTILE)
    browser.emulate(width)
    with serving(Still(scene.snapshot(), ANN)) as url:
        for page, selector in ((url, "#rows tr"), (f"{url}/#/peer/{peer_id(ANN)}", "#peer-facts dd")):
            open_page(browser, page, selector)
            assert browser.execute_script("return document.documentElement.scrollWidth") == width


def test_stalled_differing_finished_and_unknown(browser, tmp_path):
    scene = Scene(tmp_path, rounds=4)
    scene.grow(3, [ANN, BOB, CAT], states={CAT: bytes(32)})
    scene.now += 600
    with serving(source := Still(scene.snapshot())) as url:
        open_page(browser, url)
        assert (browser.text("#phase"), browser.text("#time-left")) == ("Stalled", "No trainers online")
        assert browser.text(".tile.bad strong") == "1 differs"

        scene.grow(1, [ANN, BOB])
        source.show(scene.snapshot())
        until(lambda: browser.text("#time-left") == "Finished", "the finished page")
        assert browser.text("#round") == "Round 4 of 4 · 100%" and browser.complaints() == []

        open_page(browser, f"{url}/#/peer/nobody", "#peer-head h1")
        assert "has not heard" in browser.text("#peer-head")
    until(lambda: "last figures" in browser.text("#stale"), "the note that the node has stopped")
    assert browser.text("#phase") == "Finished"


def test_an_exclusion_and_a_pause_show_with_their_reasons(browser, scene):
    scene.grow(3, [ANN, BOB])
    scene.poll()
    tip = scene.block(scene.head, [ANN])
    tip.standing = Standing(rounds=1500, paused=True, bars=(Bar(BOB, "copied", 4),))
    scene.switch(tip)
    with serving(Still(scene.snapshot(), BOB)) as url:
        open_page(browser, url)
        for phrase in ("Excluded: copied", "Paused by the host", "was put out of the run", "1,500"):
            assert phrase in browser.text("body")
        open_page(browser, f"{url}/#/peer/{peer_id(BOB)}", "#peer-facts dd")
        assert browser.texts("#peer-facts dd")[:2] == ["Its updates are copies of another peer's", "30"]
        assert browser.complaints() == []


@pytest.mark.parametrize(
    ("wait", "words"), [(0.6, "The network limits this run"), (0.05, "Compute sets the pace")]
)
def test_it_says_what_limits_the_run(browser, tmp_path, wait, words):
    scene = Scene(tmp_path)
    scene.grow(3, [ANN, BOB])
    for author in (ANN, BOB):
        scene.say(author, network_wait=wait)
    with serving(Still(scene.snapshot())) as url:
        open_page(browser, url, "#limit")
        assert words in browser.text("#limit") and f"{wait:.0%}" in browser.text("#limit")


def test_an_ended_run_says_so_and_how_to_get_its_weights(browser, tmp_path):
    scene = Scene(tmp_path)
    scene.grow(3, [ANN, BOB])
    scene.obey([ANN], "revoke", target=BOB)
    scene.obey([ANN], "end")
    with serving(source := Still(scene.snapshot())) as url:
        open_page(browser, url)
        assert (browser.text("#phase"), browser.text("#time-left")) == ("Ended", "Ended by the host")
        assert browser.text("#round") == "Round 5 of 1,000 planned · 0.5%"
        assert "The host ended the run" in browser.text("#events")
        assert "was revoked" in browser.text("#events")
        assert browser.text("#join-command").endswith(" && distro-peer export my-model")
        browser.one("#filter").send_keys("revoked")
        assert browser.texts("#rows .state") == ["Revoked"]

        scene.order("extend", rounds=10)
        source.show(scene.snapshot())
        until(lambda: browser.text("#round") == "Round 5 of 10 · 50%", "the extension")
        assert "extend" in browser.text("#events li:first-child") and browser.text("#phase") != "Ended"


def test_a_link_never_shows_another_peer_while_the_node_is_away(browser, scene):
    scene.grow(3, [ANN], tokens=10)
    scene.grow(1, [BOB], tokens=70)
    with serving(Still(scene.snapshot(), ANN, BOB)) as url:
        open_page(browser, f"{url}/#/peer/{peer_id(ANN)}", "#peer-facts dd")
    until(lambda: browser.text("#phase") == "Offline", "the stale page")
    for key, tokens in ((BOB, "70"), (CAT, "")):
        browser.get(f"{url}/#/peer/{peer_id(key)}")
        until(lambda key=key: browser.text("#peer-head code") == peer_id(key), "the other peer")
        assert browser.one("#peer-tiles strong").text == tokens
        assert not browser.one("#credit-chart").is_displayed()


def test_two_peers_of_one_name_look_different_on_a_phone(browser, scene):
    scene.grow(3, [ANN, BOB])
    for key in (ANN, BOB):
        scene.say(key, "attic")
    browser.emulate(360)
    with serving(Still(scene.snapshot())) as url:
        open_page(browser, url)
        for selector in ("#rows .name", "#events a", "#network text"):
            shown = [one.text for one in browser.find_elements("css selector", selector)]
            assert len({text for text in shown if "attic" in text}) == 2, selector


def test_the_line_to_paste_suits_the_machine_and_explains_the_token(browser, tmp_path):
    scene, source = Scene(tmp_path, invite_only=True), "git+https://code.example/swarm@abc"
    with serving(Still(snapshot := scene.snapshot(source))) as url:
        open_page(browser, url)
        assert "distro-bootstrap invite" in browser.text("#join-note")
        browser.one("#machine [value=old_nvidia]").click()
        browser.one("#copy-install").click()
        until(lambda: browser.text("#copy-install") == "Copied", "the copy")
        browser.set_permissions("clipboard-read", "granted")
        assert browser.execute_script("return navigator.clipboard.readText()") == (
            f'uv tool install --python ">=3.11,<3.14" --torch-backend cu126 "distro-swarm[hf] @ {source}"'
            f" && {snapshot.stats.run.join}"
        )
        machines = browser.find_elements("css selector", "#machine option")
        assert [one.get_attribute("value") for one in machines] == list(snapshot.stats.run.install)


def test_alerts_sources_scores_and_samples(browser, scene):
    curve = stats.Curve([0, 100], [3.0, 2.5])
    source = Still(scene.snapshot())
    source._stats = replace(
        source.stats(),
        alerts=[stats.Alert("loss_spike", "Go back with `distro-bootstrap rollback 40`.")],
        data=[
            stats.DataSource("web", 0.75, 0.74, 10**9, None),
            stats.DataSource("code", 0.25, 0.26, 99, 1.5),
        ],
        held_out_by_source={"web": curve, "code": curve},
        evaluation=stats.Evaluation({"piqa": curve}, 100, [stats.Sample("Once", HOSTILE)]),
        stages=[stats.Stage(0, 9, 2, 1500.0, False), stats.Stage(4, 9, 1, 700.0, True)],
        admission=stats.Admission(
            "work",
            5,
            [stats.Applicant("12D3-newcomer", 0.5)],
            [stats.Suspect("12D3-doubtful", "copied", 2, 0.8)],
            1,
        ),
    )
    with serving(source) as url:
        open_page(browser, url, "#mixture tr")
        assert browser.texts("#alerts code") == ["distro-bootstrap rollback 40"]
        assert browser.texts("#mixture td") == ["web", "75%", "74%", "1B read", "code", "25%", "26%", "1.50"]
        assert browser.texts("#source-chart .key span") == ["web 2.500", "code 2.500", "round 100"]
        assert browser.one("#score-chart .plot").get_attribute("data-points") == "2"
        assert ["the bottleneck" in text for text in browser.texts("#stages > *")] == [False, True]
        assert browser.texts("#admission td") == [
            "…newcomer",
            "On probation",
            "50%",
            "…doubtful",
            "2 findings: copied",
            "80%",
        ]
        assert not browser.texts("#samples img, #samples script") and browser.complaints() == []
