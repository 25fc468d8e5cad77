"""Profiles on disk: saving, merging, and damage."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import attnlib
from attnlib import AttnlibError
from attnlib.base.features import FEATURES, features_on
from attnlib.hardware import Hardware
from attnlib.selection import profiles
from tests.benchmarks.support import FIELDS, LAYER, ROW, by_kind, edited, machine_in, report_of, save

CPU = Hardware("CPU", "cpu", "cpu")
ONE, OTHER = LAYER.with_batch("mixed"), LAYER.with_batch("decode-1x1k")
GOOD = report_of({ONE: {"alpha": 200, "beta": 100}})
DAMAGED = {
    "empty": ("", "not JSON"),
    "cut short": (GOOD.to_json()[:200], "not JSON"),
    "a list": ("[]", "the file"),
    "nested without end": ("[" * 100_000, "recursion"),
    "newer": (edited(GOOD, ["version"], 2), "upgrade attnlib"),
    "no workloads": (edited(GOOD, ["workloads"], ...), "lacks the field 'workloads'"),
    "no time": (edited(GOOD, [*ROW, "us"], ...), "lacks the field 'us'"),
    **{f"us={us!r}": (edited(GOOD, [*ROW, "us"], us), "us must be") for us in (0, -1, float("nan"), "7", True)},
    "negative host time": (edited(GOOD, [*ROW, "host_us"], -1), "host_us must be"),
    "huge time": (edited(GOOD, [*ROW, "us"], 10**400), "too large"),
    "no heads": (edited(GOOD, ["workloads", 0, "num_kv_heads"], 0), "num_kv_heads"),
    "no sequences": (edited(GOOD, ["workloads", 0, "sequences"], []), "sequences"),
}


@pytest.fixture(autouse=True)
def machine(tmp_path):
    with machine_in(tmp_path) as machine:
        machine.install("alpha", "beta")
        yield machine


def times():
    return {(row.backend, row.workload): row.us for rows in profiles.timings(CPU).values() for row in rows}


def write_profile(text):
    path = profiles.path_for("CPU")
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("H100", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200"),
        ("../../etc", "etc"),
    ],
)
def test_a_profile_is_keyed_by_gpu(machine, gpu, name):
    assert save({ONE: {"alpha": 1}}, gpu=gpu) == machine.folder / "cache" / "profiles" / f"{name}.json"
    assert not times()


def test_saving_replaces_only_the_same_backend_on_the_same_workload():
    save({ONE: {"alpha": 1, "beta": 2}, OTHER: {"alpha": 3}})
    save({ONE: {"alpha": 4}})
    assert times() == {("alpha", "mixed"): 4, ("beta", "mixed"): 2, ("alpha", "decode-1x1k"): 3}


def test_a_profile_keeps_host_times():
    save({ONE: {"alpha": {"us": 1, "host_us": 2, "plan_us": 3}, "beta": 4}})
    save({OTHER: {"alpha": 5}})
    kept = [(row.us, row.host_us, row.plan_us) for rows in profiles.timings(CPU).values() for row in rows]
    assert sorted(kept) == [(1, 2, 3), (4, 0, 0), (5, 0, 0)]


def test_a_repeated_select_follows_the_cache_folder(monkeypatch, tmp_path):
    save(by_kind({"alpha": 200, "beta": 100}))
    spec = attnlib.Spec(**FIELDS)
    assert attnlib.select(spec).name == attnlib.select(**FIELDS).name == "beta"
    monkeypatch.setenv("ATTNLIB_CACHE_DIR", str(tmp_path / "another"))
    assert attnlib.select(spec).name == attnlib.select(**FIELDS).name == "alpha"


def test_the_users_rows_lie_over_the_shipped_ones(machine):
    machine.ship(GOOD)
    path = save({ONE: {"alpha": 4}})
    assert times() == {("alpha", "mixed"): 4, ("beta", "mixed"): 100}
    assert [rows[0].source for rows in profiles.timings(CPU).values()] == [str(path), "the shipped CPU profile"]


def test_a_profile_edited_on_windows_still_counts():
    write_profile("").write_text(edited(GOOD, [*ROW, "backend"], " Alpha "), encoding="utf-16")
    assert times() == {("alpha", "mixed"): 200, ("beta", "mixed"): 100}


def test_held_out_failed_and_auto_rows_never_rank(machine):
    report = report_of({ONE: {"alpha": 1, "auto": 2}, replace(OTHER, held_out=True): {"alpha": 3}})
    report.add(ONE, replace(report.results[ONE][0], backend="beta", status="wrong"))
    machine.ship(report)
    assert times() == {("alpha", "mixed"): 1}


def test_saves_at_the_same_time_lose_nothing():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save({ONE: {f"backend{n}": n}}), range(1, 9)))
    assert sorted(times().values()) == list(range(1, 9))


def test_a_save_that_fails_half_way_leaves_the_old_profile(monkeypatch):
    path = save({ONE: {"alpha": 1}})
    before = path.read_bytes()

    def fill_the_disk(self, text, **_):
        self.write_bytes(text[:10].encode())
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fill_the_disk)
        with pytest.raises(AttnlibError, match=f"cannot save the profile {path}: No space"):
            save({ONE: {"alpha": 2}})
    assert path.read_bytes() == before
    assert {each.name for each in path.parent.iterdir()} <= {"cpu.json", "cpu.lock"}


@pytest.mark.parametrize(("text", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_profile_gives_one_warning_that_names_it(text, cause):
    path = write_profile(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = {attnlib.select(**FIELDS | {"head_dim": dim}).name for dim in (32, 64)}
        explanation = attnlib.explain(**FIELDS)
    (warning,) = caught
    assert str(path) in str(warning.message)
    assert cause in str(warning.message)
    assert names == {"alpha"}
    assert "default order" in str(explanation)


def test_a_damaged_profile_does_not_void_the_shipped_one(machine):
    machine.ship(report_of(by_kind({"alpha": 200, "beta": 100})))
    write_profile("{")
    with pytest.warns(UserWarning, match="ignores the profile"):
        assert attnlib.select(**FIELDS).name == "beta"


def test_saving_over_a_damaged_profile_keeps_it_aside():
    path = write_profile("{ an edit by hand")
    with pytest.warns(UserWarning, match="moved the profile"):
        save({ONE: {"alpha": 1}})
    assert path.with_suffix(".1.bak").read_text() == "{ an edit by hand"
    assert times() == {("alpha", "mixed"): 1}


def test_a_cache_folder_that_is_a_file_means_no_profile(machine):
    (machine.folder / "cache").write_text("")
    assert attnlib.select(**FIELDS).name == "alpha"
    with pytest.raises(AttnlibError, match="cannot save the profile"):
        save({ONE: {"alpha": 1}})


@pytest.mark.parametrize("name", FEATURES)
def test_a_profile_keeps_each_feature_of_its_workload(name):
    on = {name: FEATURES[name].typical}
    profiles.save("CPU", report_of({replace(ONE, **on): {"alpha": 200}, OTHER: {"alpha": 100}}).timings())
    assert [features_on(row) for row in profiles.timings(CPU)["alpha"]] == [on, {}]
